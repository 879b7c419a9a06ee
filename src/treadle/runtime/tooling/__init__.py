"""A turn's tool calls: judged, approved, run, corrected and undone."""
