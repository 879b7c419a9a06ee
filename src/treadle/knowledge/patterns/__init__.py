"""Patterns: reference knowledge that is chosen for a question."""
