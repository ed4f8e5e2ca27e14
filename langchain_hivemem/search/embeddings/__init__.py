"""Turning text into vectors: on this machine by default, or through a provider."""

from langchain_core.embeddings import Embeddings

from langchain_hivemem import settings
from langchain_hivemem.search.embeddings.hosted import HostedEmbeddings
from langchain_hivemem.search.embeddings.local import DEFAULT_MODEL, SHORT_NAMES, LocalEmbeddings


def configured() -> Embeddings | None:
    """Return the embeddings that the settings choose. Nothing loads until they are used."""
    provider, model = settings.get("embedding.provider"), settings.get("embedding.model")
    if provider in ("openai", "gemini"):
        # A provider's default model reads many languages already.
        return HostedEmbeddings(provider, None if str(model).lower() in SHORT_NAMES else model)
    return LocalEmbeddings(model or DEFAULT_MODEL) if provider == "local" else None
