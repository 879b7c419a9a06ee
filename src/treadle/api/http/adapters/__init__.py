"""Each agent, as other protocols expect it."""
