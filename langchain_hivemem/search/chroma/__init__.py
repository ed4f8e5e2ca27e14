"""Chroma as an index of the vectors in SQL: embedded, or on a server.

It is given ids and vectors only, because text that is deleted stays in its files. It is never
asked to filter with `where`, which takes a hundred times as long as a plain query.
"""
