"""What may expire, kept in Valkey or Redis. Only a server that names one imports this."""
