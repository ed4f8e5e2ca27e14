"""Keyword and semantic search, for the store, notes and conversations.

Start with `index`, which keeps the store searchable and ranks its items. Conversations are the
other `corpus`. They share the code for terms, vectors and ranking, and are searched by `recall`.

- Keyword search: `keywords` splits text into terms, and `postings` stores and queries them.
- Semantic search: `embedder` calls the model, `vectors` stores the vectors in SQL, and `semantic`
  finds the nearest ones, with the help of `chroma`.
- `phrases` has the words that show what a question asks for, such as "my" and "last time".
- `ranking` combines both into one score, and `health` has the checks of `hivemem doctor`.
"""
