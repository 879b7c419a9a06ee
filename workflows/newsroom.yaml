# Try: treadle chat newsroom -m "Write a short note on our best region. Have it checked."
# The members' answers arrive later, in the same session: see docs/messaging.md.
apiVersion: loom/v1
kind: Workflow
metadata:
  name: newsroom
  description: A writer who has an analyst find the figures, and a critic read the draft.
spec:
  entrypoint: writer
  agents:
    - name: writer
      agent: writer
      description: Writes the piece, and gives it to the user.
    - name: figures
      agent: analyst
      description: Looks up the shop's sales. Ask it for every number, one question at a time.
    - name: editor
      agent: critic
      description: Reads a draft and says what to change. Send it the whole draft, once.
  communication:
    pattern: hub-and-spoke
  config:
    max_workflow_turns: 30
