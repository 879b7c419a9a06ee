"""The index of documents: which files there are, and their passages."""
