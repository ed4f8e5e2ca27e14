"""OpenAI's and Gemini's embeddings, through their LangChain packages."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from langchain_core.embeddings import Embeddings

from langchain_hivemem import settings
from langchain_hivemem.errors import HiveMemError

_DEFAULT_MODELS = {"openai": "text-embedding-3-small", "gemini": "gemini-embedding-001"}
_TIMEOUT_SECONDS = 20
# A token is at least one byte, so these keep within OpenAI's limits of 8,192 tokens for a text and
# 300,000 for a request.
_MAX_BYTES = 8000
_BATCH_SIZE = 32


class HostedEmbeddings(Embeddings):
    """A provider's embeddings. The provider's package is imported on first use."""

    def __init__(self, provider: str, model: str | None) -> None:
        self._provider = provider
        self._api_key = settings.get(f"{provider}.api_key")
        self.model = model or _DEFAULT_MODELS[provider]

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        with self._translate_errors():
            return self._client.embed_documents([_truncate(text) for text in texts])

    def embed_query(self, text: str) -> list[float]:
        with self._translate_errors():
            return self._client.embed_query(_truncate(text))

    @cached_property
    def _client(self) -> Embeddings:
        options: dict[str, Any] = {"api_key": self._api_key} if self._api_key else {}
        create_client = _openai_client if self._provider == "openai" else _gemini_client
        return create_client(model=self.model, **options)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The provider's error is not chained, because its message can contain the API key.
            reason = " ".join(str(error).split())
            reason = reason.replace(self._api_key, "***") if self._api_key else reason
            raise HiveMemError(f"cannot embed with {self.model}: {reason}") from None


def _openai_client(**options: Any) -> Embeddings:
    from langchain_openai import OpenAIEmbeddings

    # The length check is off because it downloads a vocabulary, and sends token ids, which
    # OpenAI-compatible servers reject.
    return OpenAIEmbeddings(
        check_embedding_ctx_length=False,
        chunk_size=_BATCH_SIZE,
        timeout=_TIMEOUT_SECONDS,
        max_retries=1,
        **options,
    )


def _gemini_client(**options: Any) -> Embeddings:
    try:
        from langchain_google_genai import GoogleGenerativeAIEmbeddings
    except ImportError:
        raise HiveMemError(
            'install its package with: pip install langchain-google-genai (the "gemini" extra)'
        ) from None
    # Google's client gives each request a timeout of None, which overrides its HTTP client's own.
    hooks = {"request": [_set_timeout]}
    return GoogleGenerativeAIEmbeddings(client_args={"event_hooks": hooks}, **options)


def _set_timeout(request: Any) -> None:
    stages = ("connect", "read", "write", "pool")
    request.extensions["timeout"] = dict.fromkeys(stages, _TIMEOUT_SECONDS)


def _truncate(text: str) -> str:
    return text[:_MAX_BYTES].encode(errors="replace")[:_MAX_BYTES].decode(errors="ignore")
