"""Everything that relies on a private name of LangChain, LangGraph, deepagents, Chroma or pydantic.

Each assumption is checked when it is first needed, and has a test in `tests/compat`. If one does
not hold, the code takes a slower public path, or raises an error that names the versions.
"""
