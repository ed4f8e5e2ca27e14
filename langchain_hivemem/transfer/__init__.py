"""Copying records into a location, from another location or from LangGraph's savers and stores.

`loop` is the one loop that every copy runs. `rows` supplies it with rows of another location, and
`readers` reads savers and stores. Threads and items have their sources in `checkpoints.importing`
and `store.importing`, and `migration` combines them for `hivemem migrate`.
"""
