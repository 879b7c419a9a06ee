"""A revision's way to its users: checks, canaries, replays and what it widens."""
