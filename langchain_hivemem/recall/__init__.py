"""Searching stored conversations, and recalling earlier messages into a prompt.

Saving a message does no work for search. Each search first indexes whatever is new.

- `search` is the entry point.
- `records` defines how threads are read from a saver, and what a search returns.
  `sessions` reads chat histories. Everywhere else, "thread" stands for either.
- `index` copies messages into the search index, as `passages`. Its SQL is in `queries`, and
  `tables` holds it in memory.
- `question` parses a query, with the words that `search/phrases.py` lists.
- `scoring` scores the passages, and `selection` chooses among them.
- `source` adds the results to a prompt, and `tools` lets a model search. `quoting` formats both.
"""
