"""Embeddings that are computed on this machine."""

import os
import threading
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from langchain_core.embeddings import Embeddings

from langchain_hivemem.errors import ArgumentError, HiveMemError

if TYPE_CHECKING:
    from langchain_hivemem.search.embeddings.encoder import Encoder

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
SHORT_NAMES = {"multilingual": "sentence-transformers/distiluse-base-multilingual-cased-v2"}


class LocalEmbeddings(Embeddings):
    """A sentence-transformers model on ONNX Runtime: no server, no API key and no PyTorch.

        LocalEmbeddings().embed_query("Which cache do we use?")

    `model` is a name on the Hugging Face Hub, downloaded on first use, or a folder, or
    `"multilingual"`. `file` is the ONNX file in it; by default a quantized one if there is one.
    """

    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, file: str | None = None
    ) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
            raise ArgumentError(f"model must be a name on the Hub or a folder, not {model!r}")
        folder = Path(model).expanduser()
        name = SHORT_NAMES.get(os.fspath(model).lower(), os.fspath(model))
        self._model = str(folder.resolve()) if folder.is_dir() else name
        self._file = file

    def __repr__(self) -> str:
        file = f", file={self._file!r}" if self._file else ""
        return f"LocalEmbeddings({self._model!r}{file})"

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        """Return a unit vector for each text. What is past the model's length is left out."""
        return self._encode(texts, "document") if texts else []

    def embed_query(self, text: str) -> list[float]:
        """Return the unit vector of a search query."""
        return self._encode([text], "query")[0]

    def _encode(self, texts: list[str], role: Literal["query", "document"]) -> list[list[float]]:
        try:
            with _loading.setdefault(os.getpid(), threading.Lock()):
                encoder = _load(self._model, self._file)
            return encoder.encode(texts, role)
        except HiveMemError:
            raise
        except Exception as error:  # ONNX Runtime and tokenizers raise plain exceptions.
            raise HiveMemError(f"cannot run the embedding model {self._model}: {error}") from error


# One lock per process, because a fork copies a lock as held.
_loading: dict[int, threading.Lock] = {}


@lru_cache(maxsize=2)
def _load(model: str, file: str | None) -> "Encoder":
    # ONNX Runtime would send usage reports to its maker, from threads that hang a fork at exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from langchain_hivemem.search.embeddings.encoder import Encoder
    from langchain_hivemem.search.embeddings.model_files import locate

    return Encoder(*locate(model, file))
