"""TLS for both ports."""
