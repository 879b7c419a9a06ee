# Try: treadle workflows run write-function "Parse a duration such as 1h30m into seconds"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: write-function
  description: One agent writes a function, and another reviews it until nothing is left to mend.
spec:
  type: pair-programming
  variables: {language: Python}
  task: "{{input}}"
  language: "{{language}}"
  driver_agent_id: writer
  navigator_agent_id: reviewer
  quality_criteria:
    - Bad input raises an error that names the cause.
    - Tests cover the edge cases.
