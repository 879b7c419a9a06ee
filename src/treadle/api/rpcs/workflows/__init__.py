"""Workflows, their runs, and councils."""
