# Try: treadle workflows run debate-decision "Should we ship on Fridays?"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: debate-decision
  description: Argues a choice out, and reports what is agreed and what is not.
spec:
  type: debate
  topic: |
    Which way should we go? Say what it costs, and what evidence would change your mind.

    {{input}}
  agent_ids: [analyst, critic]
  rounds: 3
  moderator_agent_id: writer
