apiVersion: loom/v1
kind: Agent
metadata:
  name: default
  description: A general assistant.
spec:
  system_prompt: You are a helpful assistant.
