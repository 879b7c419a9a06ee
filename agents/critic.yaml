# A member of the workflows in workflows/.
apiVersion: loom/v1
kind: Agent
metadata:
  name: critic
  description: Finds what is wrong, missing or unclear.
spec:
  system_prompt: You look for what is wrong, missing or unclear. Be specific, and put the worst first.
