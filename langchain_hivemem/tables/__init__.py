"""Parse tables and documents, and run SQL on them, in a confined worker process.

The application's process uses `client`, which sends requests to the worker, and `formats`, which
detects media types. It never imports DuckDB. The worker process starts in `worker`, which runs
queries itself and parses content with `readers`.

Text and sheets go through `dialect` (cells), `regions` (tables), `layout` (header and footer) and
`inference` (types), in that order. `delimited` drives those steps, and `records` reads JSON.

The worker imports this package, so no module here may import LangChain, Pydantic or NumPy.
"""
