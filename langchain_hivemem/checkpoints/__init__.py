"""`HiveSaver`, a LangGraph checkpointer that can replay recent days into a new thread.

`saver` has the public class, and `dataset` says who may read a thread and what deleting it removes.
`storage` describes the stored format.
"""
