# Try: treadle workflows run best-of-three "A subject line for a mail about our new opening hours"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: best-of-three
  description: Has three drafts written at once, and keeps the best.
spec:
  type: fork-join
  prompt: "{{input}}"
  agent_ids: [writer, writer, writer]
  merge_strategy: best
