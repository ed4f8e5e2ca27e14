"""Searching what people and the model said, by words and by meaning.

A write to a thread does nothing for search. A search first has `indexing` bring the threads in its
`scope` up to date, as `passages`. Then `scoring` ranks those for the `question`.
"""
