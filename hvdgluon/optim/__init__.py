"""One optimizer over a flat buffer, for workers, servers and the Redis primary."""
