"""The wire formats, one module each. They encode and decode, and do no I/O."""
