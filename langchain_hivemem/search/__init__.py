"""Finding text by its words and by its meaning.

`index` is the entry point. It keeps a `corpus` searchable, by `postings` for its words and by
`vectors` for its meaning, and `ranking` turns the evidence from both into one score.
"""
