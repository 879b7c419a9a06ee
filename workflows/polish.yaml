# Try: treadle workflows run polish "Tell customers that Sunday's deliveries move to Monday"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: polish
  description: Drafts a text, which an editor sends back until it is clear.
spec:
  type: iterative
  max_iterations: 4
  restart_policy: {enabled: true}
  pipeline:
    initial_prompt: "{{input}}"
    stages:
      - agent_id: writer
      - agent_id: critic
        prompt_template: |
          The brief was: {{input}}
          Send this draft back only if a reader could misunderstand it. Otherwise reply with the
          draft alone, with its slips mended.

          {{previous}}
