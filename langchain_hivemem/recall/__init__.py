"""Searching stored conversations, and recalling earlier messages into a prompt.

Saving a message does no work for search. `search` first has `index` copy what is new from a
`source` as `passages`. It then computes `signals` for the `question`, and the shared ranker scores
them. `tools` shows the results to a model.
"""
