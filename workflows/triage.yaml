# Try: treadle chat triage -m "Which product sold best?"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: triage
  description: Sends a message to the agent that can answer it.
spec:
  type: conditional
  condition_agent_id: default
  condition_prompt: |
    Is this message about sales figures, about one customer's order, or about something else?
    Answer with one word: sales, order or other.

    {{input}}
  retry_policy: {max_retries: 1}
  branches:
    sales: {type: pipeline, initial_prompt: "{{input}}", stages: [{agent_id: analyst}]}
    order: {type: pipeline, initial_prompt: "{{input}}", stages: [{agent_id: support}]}
    other: &general {type: pipeline, initial_prompt: "{{input}}", stages: [{agent_id: default}]}
  default_branch: *general
