"""Finding text by its words and by its meaning, for everything that is searched.

`keywords` splits text into terms, `embeddings` turns it into vectors, and `ranking` joins the two
scores into one. Stored text is indexed in SQL (`queries`), and Chroma indexes its vectors.
"""
