"""What callers and operators do with sessions, other than taking turns."""
