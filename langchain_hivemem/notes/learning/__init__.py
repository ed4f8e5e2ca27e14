"""Learning notes from conversations. A run queues its messages, and a model reads them later."""
