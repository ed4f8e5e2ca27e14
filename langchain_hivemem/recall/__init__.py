"""Searching stored conversations, and recalling earlier messages into a prompt.

Saving a message does no work for search. Each search first indexes whatever is new.

- `search` is the entry point.
- `records` defines how threads are read from a saver, and what a search returns.
- `index` copies messages into the search index, as `passages`. Its SQL is in `queries`.
- `question` finds the date and the speaker that a query names.
- `scoring` scores the passages.
- `tools` shows the results to a model, in its prompt or through tools.
"""
