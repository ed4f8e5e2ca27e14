"""Learning notes from conversations: what is said is queued, and a model reads it afterwards."""
