"""Parsing content once, in the confined process, into typed tables and readable text."""

from langchain_hivemem.tables import process
from langchain_hivemem.tables.outline import Parsed

LIMITS = process.JobLimits(
    seconds=120,
    megabytes=2000,
    message="it is damaged or too large to read: reading it was stopped {}",
)


def parse(content: process.Content, media_type: str) -> Parsed:
    """Parse text or a file, whole or in pieces. Raise `TableError` rather than misread it."""
    parsed: Parsed = process.run("parse", (media_type,), [content], LIMITS)
    return parsed
