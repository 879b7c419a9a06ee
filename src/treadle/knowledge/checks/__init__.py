"""Checked answers."""
