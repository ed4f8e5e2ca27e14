"""Notes: long-term memory.

`Notes` and `HiveStore` are two faces of one `Catalog`, which keeps items, their keyword index and
their vectors in SQL. Chroma is only an index of those vectors, and can always be rebuilt.
"""
