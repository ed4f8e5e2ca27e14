"""What `hivemem erase` counts."""

from langchain_hivemem.notes.user_data import count as count
