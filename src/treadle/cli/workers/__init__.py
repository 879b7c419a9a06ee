"""treadle serve --workers: replicas on one machine, which share its ports."""
