"""The store on PostgreSQL, which many replicas share."""
