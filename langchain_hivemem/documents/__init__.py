"""Convert documents, workbooks, emails and archives to text, rows of cells and the files in them.

Each format has its own module. `document` and `sheets` have what they share. These readers run in
the confined worker process of `tables`, so no module here may import LangChain, Pydantic or NumPy.
"""
