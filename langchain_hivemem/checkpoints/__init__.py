"""Checkpoints: a LangGraph checkpointer that replays the last days into a new thread."""
