"""How a thread is stored.

A *checkpoint* holds a *reference* for each channel. A small value is its own reference. A message
or a larger value is an *item*: stored once in its thread, in a *block*, and known by its number.

A thread's row also holds its user and history key, and a checkpoint lists the messages that have
aged out of it. The rules for both are in the package above this one.
"""
