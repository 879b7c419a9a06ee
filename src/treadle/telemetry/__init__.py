"""Traces and metrics, read from the journal."""
