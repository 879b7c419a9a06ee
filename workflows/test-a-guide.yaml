# Try: treadle workflows run test-a-guide "$(cat docs/skills.md)"
apiVersion: loom/v1
kind: Workflow
metadata:
  name: test-a-guide
  description: Finds out whether a newcomer can learn from a guide, and where it fails them.
spec:
  type: teacher-student
  objective: "To use what this guide describes. Teach from the guide alone.\n\n{{input}}"
  teacher_agent_id: critic
  student_agent_id: default
  assessment: practical
  steps:
    - {name: The first use, success_criteria: The student gives steps that would work.}
    - {name: When it goes wrong, success_criteria: The student finds the cause and the fix.}
