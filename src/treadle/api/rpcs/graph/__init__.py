"""Graph memory."""
