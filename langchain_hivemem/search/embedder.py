"""Making the vectors of items and queries, and never mixing those of two models."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from time import monotonic
from typing import Any, TypeVar

import numpy as np
from langgraph.store.base.embed import EmbeddingsLambda
from numpy.typing import NDArray

from langchain_hivemem.compat.runs import current_config, run_start
from langchain_hivemem.core.storage import VectorConfig
from langchain_hivemem.database import Database
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.search import vectors
from langchain_hivemem.search.corpus import Corpus
from langchain_hivemem.search.vectors import EmbeddingModel
from langchain_hivemem.utils.batches import Progress

logger = logging.getLogger(__name__)

T = TypeVar("T")
Vectors = NDArray[np.float32]

_BATCH = 256
_BACKLOG_BATCH = 64  # Closing waits for the batch that is being embedded.
_MAX_REFUSALS_IN_A_ROW = 3
# Stored with each model that has no name, so this text never changes.
_PROBE = "Which cache did the team choose on 3 May, and why? Der Bär schläft. 我们用缓存。"
_UNRELATED = (
    "How do I clean a cast iron pan?",
    "The committee postponed its vote on the merger.",
    "My sister is learning to surf this summer.",
    "The compiler reports a missing semicolon.",
)
_SAME_MODEL_COSINE = 0.98  # One quantized model differs a little from one processor to another.

_SLOW_SECONDS = 2
_MAX_PAUSE_SECONDS = 300


class Outage:
    """Warns once when attempts start to fail, and pauses them if failing takes long."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._warned = False
        self._paused_until = 0.0

    def attempt(self, action: Callable[[], T]) -> T | None:
        """Return what `action` returns, or None if it fails or is paused."""
        start = monotonic()
        if start < self._paused_until:
            return None
        try:
            result = action()
        except Exception as error:
            if (spent := monotonic() - start) > _SLOW_SECONDS:
                self._paused_until = monotonic() + min(20 * spent, _MAX_PAUSE_SECONDS)
            if not self._warned:
                self._warned = True
                logger.warning("%s. %s", str(error).rstrip(".") or repr(error), self._consequence)
            return None
        self._warned = False
        return result


class Embedder:
    def __init__(self, database: Database, corpus: Corpus, config: VectorConfig) -> None:
        self._database = database
        self._corpus = corpus
        self._embeddings, self._query_vectors = config.embeddings, config.query_vectors
        self._models: dict[int, EmbeddingModel] = {}

    def query(self, text: str) -> tuple[EmbeddingModel, Vectors]:
        """Embed a query. A run that searches notes and conversations for it asks the model once."""
        run = run_start(current_config())
        key = (run, hash(text))
        if (vector := self._query_vectors.get(key)) is None:
            [vector] = unit_vectors([self._call("embed_query", text)], 1)
            if run is not None:
                self._query_vectors.put(key, vector)
        return self._model(len(vector)), vector

    @cached_property
    def baseline(self) -> float:
        """The cosine of texts with nothing in common: about 0 for some models, .75 for others."""
        with suppress(Exception):  # A table of ready-made vectors has none for these.
            made = unit_vectors([self._call("embed_query", text) for text in _UNRELATED], 4)
            return float(np.clip((made @ made.T)[np.triu_indices(4, 1)].mean(), 0, 0.95))
        return 0.0

    def embed(self, texts: Mapping[int, Sequence[str]], progress: Progress) -> None:
        """Make and store the vectors of some items' texts."""
        ids = list(texts)
        for start in range(0, len(ids), _BATCH):
            progress("Embedding", start, len(ids))
            self._store({item_id: texts[item_id] for item_id in ids[start : start + _BATCH]})

    def catch_up(self, model: EmbeddingModel, item_ids: Sequence[int], progress: Progress) -> None:
        """Make the vectors that items lack. If some cannot be made, make the rest and raise."""
        refusals = []
        for done in range(0, len(item_ids), _BACKLOG_BATCH):
            progress("Embedding", done, len(item_ids))
            with self._database.read() as tx:
                texts = vectors.texts_to_embed(tx, model, item_ids[done : done + _BACKLOG_BATCH])
            if not texts:
                continue
            try:
                self._store(texts)
            except Exception:
                refusals += self._store_singly(texts)
        if refusals:
            raise refusals[0]

    def _store_singly(self, texts: Mapping[int, Sequence[str]]) -> list[Exception]:
        """Keep one text that the model refuses from holding up all the others."""
        refusals, in_a_row = [], 0
        for item_id, own in texts.items():
            try:
                self._store({item_id: own})
                in_a_row = 0
            except Exception as error:
                if (in_a_row := in_a_row + 1) == _MAX_REFUSALS_IN_A_ROW:
                    raise
                refusals.append(error)
        return refusals

    def _store(self, texts: Mapping[int, Sequence[str]]) -> None:
        flat = [text for own in texts.values() for text in own]
        made = unit_vectors(self._call("embed_documents", flat), len(flat))
        model, rows = self._model(made.shape[1]), iter(made)
        by_item = {item_id: [next(rows).tobytes() for _ in own] for item_id, own in texts.items()}
        with self._database.write(self._corpus.name) as tx:
            vectors.add(tx, model, by_item)

    def _model(self, dimensions: int) -> EmbeddingModel:
        if dimensions not in self._models:
            name, probe = self._identity()
            with self._database.read() as tx:
                model = _find(vectors.models(tx, self._corpus), name, dimensions, probe)
            if model is None:
                with self._database.write(self._corpus.name) as tx:
                    model = _find(vectors.models(tx, self._corpus), name, dimensions, probe)
                    model = model or vectors.add_model(tx, self._corpus, name, dimensions, probe)
            self._models[dimensions] = model
        return self._models[dimensions]

    def _identity(self) -> tuple[str, bytes]:
        """Return the model's name or, if it has none, its type's and its vector for one text."""
        for attribute in ("model", "model_name", "model_id"):
            if isinstance(name := getattr(self._embeddings, attribute, None), str):
                return name, b""
        probe = b""
        with suppress(Exception):  # A table of ready-made vectors has none for this text.
            probe = unit_vectors([self._call("embed_query", _PROBE)], 1).tobytes()
        function = getattr(self._embeddings, "func", None)
        return getattr(function, "__qualname__", type(self._embeddings).__name__), probe

    def _call(self, method: str, argument: object) -> Any:
        if isinstance(self._embeddings, EmbeddingsLambda) and hasattr(self._embeddings, "afunc"):
            # On a thread of its own, because this one may be running an event loop.
            with ThreadPoolExecutor(1) as thread:
                call = getattr(self._embeddings, f"a{method}")(argument)
                return thread.submit(asyncio.run, call).result()
        return getattr(self._embeddings, method)(argument)


def from_bytes(stored: Sequence[bytes]) -> Vectors:
    return np.frombuffer(b"".join(stored), "<f4").reshape(len(stored), -1)


def unit_vectors(made: Any, count: int) -> Vectors:
    rows = np.asarray(made, dtype=np.float32)
    if rows.ndim != 2 or len(rows) != count or not rows.size or not np.isfinite(rows).all():
        raise HiveMemError("the embedding model did not return a vector of numbers for each text")
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return np.asarray(rows / lengths, dtype="<f4")


def _find(
    known: Sequence[EmbeddingModel], name: str, dimensions: int, probe: bytes
) -> EmbeddingModel | None:
    for model in known:
        if (model.name, model.dimensions, len(model.probe)) != (name, dimensions, len(probe)):
            continue
        if model.probe == probe or np.dot(*from_bytes([model.probe, probe])) > _SAME_MODEL_COSINE:
            return model
    return None
