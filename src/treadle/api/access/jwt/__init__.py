"""Checking JWTs."""
