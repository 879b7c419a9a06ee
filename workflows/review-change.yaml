# Try: treadle workflows run review-change "$(git diff)"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: review-change
  description: Reads a diff three times at once, each time for one kind of fault.
spec:
  type: parallel
  merge_strategy: summary
  timeout_seconds: 240
  tasks:
    - {agent_id: reviewer, prompt: "Look only for wrong results and lost data.\n\n{{input}}"}
    - {agent_id: reviewer, prompt: "Look only for security faults.\n\n{{input}}"}
    - {agent_id: critic, prompt: "What does this change leave untested or undocumented?\n\n{{input}}"}
