"""Convert PDFs, web pages and workbooks to text and to rows of cells.

Each format has its own module, and `document` has what they share. These readers run in the
confined worker process of `tables`, so no module here may import LangChain, Pydantic or NumPy.
"""
