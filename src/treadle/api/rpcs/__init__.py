"""The RPCs, as methods that any transport can call."""
