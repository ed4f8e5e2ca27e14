"""Notes: typed long-term memory, stored as items in a `HiveStore`."""
