"""Calling models, and paying for that."""
