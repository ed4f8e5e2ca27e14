"""Embedding models: a local one by default, or OpenAI's or Gemini's."""

from langchain_core.embeddings import Embeddings

from langchain_hivemem import settings
from langchain_hivemem.search.embeddings.hosted import HostedEmbeddings
from langchain_hivemem.search.embeddings.local import DEFAULT_MODEL, SHORT_NAMES, LocalEmbeddings


def from_settings() -> Embeddings | None:
    """Return the embeddings that the settings select. The model loads on first use."""
    provider, model = settings.get("embedding.provider"), settings.get("embedding.model")
    if provider in ("openai", "gemini"):
        # "multilingual" names a local model. The providers' defaults are already multilingual.
        return HostedEmbeddings(provider, None if str(model).lower() in SHORT_NAMES else model)
    return LocalEmbeddings(model or DEFAULT_MODEL) if provider == "local" else None
