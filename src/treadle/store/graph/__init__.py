"""What agents remember of their users, across sessions."""
