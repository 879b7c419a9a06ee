# Try: treadle workflows run release-notes "$(git log --oneline -20)"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: release-notes
  description: Sorts commits into changes, and writes notes that a person approves.
spec:
  type: pipeline
  variables: {audience: people who use the product}
  initial_prompt: "{{input}}"
  stages:
    - agent_id: critic
      prompt_template: |
        List the changes in these commits that {{audience}} would notice, as JSON with the lists
        "added", "fixed" and "breaking".

        {{previous}}
      output_schema:
        type: object
        required: [added, fixed, breaking]
      retry_policy: {max_retries: 2}
    - agent_id: writer
      prompt_template: |
        Write release notes for {{audience}}, with what breaks first.

        {{previous}}
      hitl_gate:
        prompt_template: "Publish these notes? An answer sends them back.\n\n{{output}}"
