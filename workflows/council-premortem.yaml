# Try: treadle workflows run council-premortem "We open a second shop in March"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: council-premortem
  description: Finds what is most likely to sink a plan, without anyone deferring to anyone.
spec:
  type: council
  topic: |
    Suppose that it is a year from now, and this plan has failed. What was the main cause?

    {{input}}
  protocol: delphi
  rounds: 3
  members:
    - name: engineering-seat
      agent_id: critic
      role: You will build and run it. Look at what is hard, untested or fragile.
    - name: finance-seat
      agent_id: analyst
      role: You will pay for it. Look at the costs, and at the numbers that it takes for granted.
    - name: customer-seat
      agent_id: writer
      role: You speak for those who are to use it. Look at why they might not.
  convergence:
    method: position_stability
  facilitator_agent_id: writer
  synthesis_prompt: |
    List the causes, the likeliest first. For each, give an early warning sign and one thing to do
    this week. Say where the panel still disagrees.
