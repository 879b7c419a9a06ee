# Try: treadle schedules trigger weekly-sales, and then: treadle schedules show weekly-sales
# With `enabled: true` it runs each Monday morning. See docs/schedules.md.
apiVersion: loom/v1
kind: Workflow
metadata:
  name: weekly-sales
  description: A short note on the shop's sales each Monday, which says what changed since the last.
spec:
  type: pipeline
  variables: {readers: the shop's owner}
  initial_prompt: |
    Today is {{date}}. Find the revenue of each region and the three best-selling products, over the
    last seven days for which there are orders.
  stages:
    - agent_id: analyst
    - agent_id: writer
      prompt_template: |
        Write a note of at most five sentences for {{readers}} from these figures. If you wrote an
        earlier note, lead with what has changed since. Add no figure of your own.

        {{previous}}
schedule:
  enabled: false
  cron: "0 8 * * mon"
  timezone: Europe/Berlin
  session_mode: resume # so the writer remembers its earlier notes
  skip_if_running: true
  missed: latest # if the server is down at eight, the note comes when it is back, within a day
  max_execution_seconds: 900
