"""How conversations are stored: a saver's `threads`, and chat histories, which are `sessions`.

A thread and a session with the same id count as one conversation. Search, forgetting, learning and
task memory call that id the `thread_id`. Where one number has to identify either kind, a thread has
the id of its row, and a session has the negative of its row's id.

- `copies` tracks what a conversation has copied from another, so that deletions reach it.
- `summaries` holds the summaries of the models that `Hive.wrap` returns.
"""
