"""Messages between agents, topics and shared memory."""
