"""Messages and shared memory between agents."""
