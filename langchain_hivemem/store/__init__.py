"""`HiveStore`, a LangGraph store. Notes are built on it.

`store` adapts LangGraph's interface to a `Catalog`, which saves, lists and searches items. The
rules for items and filters are pure functions in `entries` and `filters`, and the SQL is in
`queries`. Indexing and ranking are in the `search` package.
"""
