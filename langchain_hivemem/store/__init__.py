"""`HiveStore`, a LangGraph store, which notes are built on.

Its `Catalog` keeps items, their keyword index and their vectors in SQL. Chroma is only an index of
those vectors, and can always be rebuilt.
"""
