"""Running workflows at set times."""
