"""All code that relies on private details of LangChain, LangGraph, deepagents, Chroma or pydantic.

Each assumption is tested against the real library, and most are also checked at run time on first
use. If one fails, the code falls back to a slower public API, or raises `UnsupportedVersion`.
"""
