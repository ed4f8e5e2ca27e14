"""History: what a model sees of a conversation, and a chat history that keeps it."""
