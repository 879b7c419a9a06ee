"""Folders of documents that agents search."""
