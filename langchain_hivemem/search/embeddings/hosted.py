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
# A token is at least a byte. So a text fits OpenAI's 8,192 tokens, and a batch its 300,000.
_MAX_BYTES = 8000
_BATCH = 32


class HostedEmbeddings(Embeddings):
    """A provider's embeddings, imported on first use."""

    def __init__(self, provider: str, model: str | None) -> None:
        self._provider = provider
        self._key = settings.get(f"{provider}.api_key")
        self.model = model or _DEFAULT_MODELS[provider]

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        with self._explained():
            return self._client.embed_documents([_clipped(text) for text in texts])

    def embed_query(self, text: str) -> list[float]:
        with self._explained():
            return self._client.embed_query(_clipped(text))

    @cached_property
    def _client(self) -> Embeddings:
        options: dict[str, Any] = {"api_key": self._key} if self._key else {}
        connect = _openai if self._provider == "openai" else _gemini
        return connect(model=self.model, **options)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Not chained: a provider's message can quote the key.
            reason = " ".join(str(error).split())
            reason = reason.replace(self._key, "***") if self._key else reason
            raise HiveMemError(f"cannot embed with {self.model}: {reason}") from None


def _openai(**options: Any) -> Embeddings:
    from langchain_openai import OpenAIEmbeddings

    # Its own length check downloads a vocabulary, and sends token ids that other servers refuse.
    return OpenAIEmbeddings(
        check_embedding_ctx_length=False,
        chunk_size=_BATCH,
        timeout=_TIMEOUT_SECONDS,
        max_retries=1,
        **options,
    )


def _gemini(**options: Any) -> Embeddings:
    try:
        from langchain_google_genai import GoogleGenerativeAIEmbeddings
    except ImportError:
        raise HiveMemError(
            'install its package with: pip install langchain-google-genai (the "gemini" extra)'
        ) from None
    # Google's client gives each request a timeout of None, which overrides its HTTP client's own.
    hooks = {"request": [_limit_time]}
    return GoogleGenerativeAIEmbeddings(client_args={"event_hooks": hooks}, **options)


def _limit_time(request: Any) -> None:
    stages = ("connect", "read", "write", "pool")
    request.extensions["timeout"] = dict.fromkeys(stages, _TIMEOUT_SECONDS)


def _clipped(text: str) -> str:
    return text[:_MAX_BYTES].encode(errors="replace")[:_MAX_BYTES].decode(errors="ignore")
