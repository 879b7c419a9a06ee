"""What agents know: skills, patterns, memories, tasks, documents, and checks on answers."""
