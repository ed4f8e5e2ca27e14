"""Embeddings that are computed on this machine, and finding or downloading their model."""

import os
import threading
from collections.abc import Callable
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from langchain_core.embeddings import Embeddings

from langchain_hivemem.errors import ArgumentError, HiveMemError
from langchain_hivemem.utils.concurrency import call_with_timeout

if TYPE_CHECKING:
    from langchain_hivemem.search.embeddings.encoder import Encoder

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
SHORT_NAMES = {"multilingual": "sentence-transformers/distiluse-base-multilingual-cased-v2"}

# These are tried in order, so a quantized model is preferred.
_ONNX_FILES = (
    "onnx/model_quantized.onnx",
    "onnx/model_quint8_avx2.onnx",
    "onnx/model.onnx",
    "model_quantized.onnx",
    "model.onnx",
)
_OTHER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
)
_HUB_TIMEOUT_SECONDS = 5

# There is one lock per process id, because a forked child could inherit a lock that is held.
_load_locks: dict[int, threading.Lock] = {}


class LocalEmbeddings(Embeddings):
    """Embed text with a sentence-transformers model on ONNX Runtime.

    It needs no server, API key or PyTorch. `model` is a folder, `"multilingual"`, or a name on the
    Hugging Face Hub, which is downloaded on first use. `file` is the path of the ONNX file within
    the model. By default, a quantized file is used if there is one.

    Example:
        LocalEmbeddings().embed_query("Which cache do we use?")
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
        """Return a unit vector for each text. Text beyond the model's length limit is ignored."""
        return self._encode(texts, "document") if texts else []

    def embed_query(self, text: str) -> list[float]:
        """Return the unit vector of a search query."""
        return self._encode([text], "query")[0]

    def _encode(self, texts: list[str], role: Literal["query", "document"]) -> list[list[float]]:
        try:
            with _load_locks.setdefault(os.getpid(), threading.Lock()):
                encoder = _load_encoder(self._model, self._file)
            return encoder.encode(texts, role)
        except HiveMemError:
            raise
        except Exception as error:  # ONNX Runtime and tokenizers raise plain exceptions.
            raise HiveMemError(f"cannot run the embedding model {self._model}: {error}") from error


@lru_cache(maxsize=2)
def _load_encoder(model: str, file: str | None) -> "Encoder":
    # ONNX Runtime would send telemetry, from threads that make a forked process hang at exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from langchain_hivemem.search.embeddings.encoder import Encoder

    return Encoder(*locate(model, file))


def locate(model: str, file: str | None) -> tuple[Path, Path]:
    """Return a model's folder and its ONNX file. A cached model needs no network."""
    if (folder := Path(model)).is_dir():
        return folder, folder / _choose_onnx_file(
            model, file, lambda name: (folder / name).is_file()
        )
    if folder.is_absolute() or model.startswith((".", "~")):
        raise HiveMemError(f"the embedding model's folder {model} does not exist")
    return _find_in_cache(model, file) or _download(model, file)


def _choose_onnx_file(model: str, file: str | None, exists: Callable[[str], bool]) -> str:
    for name in [file] if file else _ONNX_FILES:
        if exists(name):
            return name
    raise HiveMemError(
        f"the embedding model {model} has no {file or 'ONNX file'}; "
        "choose a model that has one, or pass its name to LocalEmbeddings as file="
    )


def _find_in_cache(model: str, file: str | None) -> tuple[Path, Path] | None:
    # This reads the cache's documented layout directly, because importing the Hub's client takes
    # longer than loading the model.
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        onnx = _choose_onnx_file(model, file, lambda name: (folder / name).is_file())
    except (OSError, HiveMemError):
        return None
    return (folder, folder / onnx) if (folder / "tokenizer.json").is_file() else None


def _download(model: str, file: str | None) -> tuple[Path, Path]:
    from huggingface_hub import hf_hub_download

    names = _list_files(model)
    onnx = _choose_onnx_file(model, file, names.__contains__)
    for name in names:
        if any(fnmatch(name, pattern) for pattern in (*_OTHER_FILES, f"{onnx}_data")):
            hf_hub_download(model, name)
    # The ONNX file is downloaded last, so its presence shows that the cache is complete.
    path = Path(hf_hub_download(model, onnx))
    return path.parents[onnx.count("/")], path


def _list_files(model: str) -> list[str]:
    """List a model's files with one short request.

    Without a network, the Hub's download functions would retry for minutes.
    """
    from huggingface_hub import model_info

    try:
        # The client's own timeout does not cover the DNS lookup.
        info = call_with_timeout(
            _HUB_TIMEOUT_SECONDS, lambda: model_info(model, timeout=_HUB_TIMEOUT_SECONDS)
        )
        return [file.rfilename for file in info.siblings or []]
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or "no answer"
        raise HiveMemError(
            f"cannot download the embedding model {model} from the Hugging Face Hub ({reason}); "
            "check its name and the network, or set embedding.model to a folder"
        ) from error
