"""Everything that relies on a private name of LangChain, LangGraph, deepagents, Chroma or pydantic.

Each assumption has a test against the real library. Most are also checked when first needed: if one
does not hold, the code takes a slower public path, or raises an error that names the versions.
"""
