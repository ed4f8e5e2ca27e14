"""How a thread is stored. Nothing here knows about lookback or users.

A *checkpoint* holds a *reference* for each channel. A small value is its own reference. A message
or a larger value is an *item*: stored once in its thread, in a *block*, and known by its number.
"""
