"""Reading tables as people save them, and querying them, in a confined process.

`parsing` and `query` hand work to that process. It starts in `worker`, and goes on in `readers` or
`answering`. It imports this package, so nothing here may import LangChain.
"""
