"""An agent, from its spec: its models, its tools and its roles."""
