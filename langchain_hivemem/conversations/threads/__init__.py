"""How a thread is stored.

A *checkpoint* holds a *reference* for each channel. A small value is its own reference. A message
or a larger value is an *item*, which is stored once in its thread and is identified by a number.
Consecutive items share a row, which is called a *block*.

From the top down: `thread` opens a thread in a transaction, `values` and `transcripts` convert
channel values to references, `items` assigns the numbers, `blocks` reads and writes the blocks,
`codec` encodes the rows, and `queries` has the SQL.
"""
