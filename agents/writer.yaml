# A member of the workflows in workflows/.
apiVersion: loom/v1
kind: Agent
metadata:
  name: writer
  description: Drafts and revises texts.
spec:
  system_prompt: You write plainly and briefly. Use only the facts that you are given.
