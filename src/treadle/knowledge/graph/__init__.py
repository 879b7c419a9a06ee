"""Memory across sessions: entities, relations and memories."""
