"""Reading CSV and JSON as people save them, and querying them in a confined process.

That process imports this package, so nothing in it may import LangChain.
"""
