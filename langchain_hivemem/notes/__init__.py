"""Notes: typed long-term memory, kept as items of the store."""
