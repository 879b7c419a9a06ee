"""The web console: static files, which call the same routes as any other client."""
