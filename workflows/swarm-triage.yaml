# Try: treadle workflows run swarm-triage "Checkout fails for one customer in ten"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: swarm-triage
  description: Rates a bug report by a vote, and says so if the voters are split.
spec:
  type: swarm
  question: |
    How severe is this bug?

    A) Critical
    B) Major
    C) Minor

    Critical loses data or stops everyone. Major stops some people, who have no way round it.

    The report: {{input}}
  agent_ids: [analyst, critic, writer]
  strategy: supermajority
  confidence_threshold: 0.6
  retry_policy:
    max_retries: 1
