"""Building the prompt that a model is sent, and observing its reply."""
