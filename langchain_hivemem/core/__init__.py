"""What the parts share: who is calling, storage, deletion, background work and caches."""
