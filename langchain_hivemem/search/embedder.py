"""Calling the embedding model for items and queries, and identifying which model it is."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

import numpy as np
from langgraph.store.base.embed import EmbeddingsLambda
from numpy.typing import NDArray

from langchain_hivemem.compat.runs import current_config, run_start
from langchain_hivemem.core.storage import VectorConfig
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.search import vectors
from langchain_hivemem.search.corpus import Corpus
from langchain_hivemem.search.encrypted_vectors import EncryptedVectors
from langchain_hivemem.search.vectors import EmbeddingModel
from langchain_hivemem.utils.batches import Progress, batched
from langchain_hivemem.utils.concurrency import call_with_timeout, unlocked_cached_property

logger = logging.getLogger(__name__)

T = TypeVar("T")
Vectors = NDArray[np.float32]

_BATCH_SIZE = 256
_BACKLOG_BATCH_SIZE = 64  # Closing waits for the batch that is being embedded.
_RESTORED_BATCH_SIZE = 2000
_MAX_CONSECUTIVE_FAILURES = 3
# A model that has no name is identified by its stored vector for this text. Never change it.
_PROBE = "Which cache did the team choose on 3 May, and why? Der Bär schläft. 我们用缓存。"
_UNRELATED_TEXTS = (
    "How do I clean a cast iron pan?",
    "The committee postponed its vote on the merger.",
    "My sister is learning to surf this summer.",
    "The compiler reports a missing semicolon.",
)
_SAME_MODEL_COSINE = 0.98  # One quantized model differs a little from one processor to another.

# After a failure that took this long, attempts pause for a multiple of the time that it took.
_SLOW_SECONDS = 2
_PAUSE_FACTOR = 20
_MAX_PAUSE_SECONDS = 300
_TRIAL_SECONDS = 10


class CircuitBreaker:
    """Runs calls that may fail. It warns once per outage, and pauses calls after a slow failure.

    After a pause, one call tries again while the others are still skipped.

    Args:
        consequence: A sentence for the warning, which says what the failure means for the user.
    """

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._warned = False
        self._paused_until = 0.0

    def attempt(self, action: Callable[[], T]) -> T | None:
        """Return what `action` returns, or None if it fails or is paused."""
        start = monotonic()
        if start < self._paused_until:
            return None
        if self._paused_until:
            self._paused_until = start + _TRIAL_SECONDS
        try:
            result = action()
        except Exception as error:
            spent = monotonic() - start
            pause = min(_PAUSE_FACTOR * spent, _MAX_PAUSE_SECONDS)
            self._paused_until = monotonic() + pause if spent > _SLOW_SECONDS else 0
            if not self._warned:
                self._warned = True
                logger.warning("%s. %s", str(error).rstrip(".") or repr(error), self._consequence)
            return None
        self._warned, self._paused_until = False, 0
        return result


class Embedder:
    """Makes and stores the vectors of one corpus."""

    def __init__(
        self,
        database: Database,
        corpus: Corpus,
        config: VectorConfig,
        cache: EncryptedVectors | None = None,
    ) -> None:
        self._cache = cache
        self._database = database
        self._corpus = corpus
        self._embeddings, self._query_vectors = config.embeddings, config.query_vectors
        self._models: dict[int, EmbeddingModel] = {}

    def query(self, text: str) -> tuple[EmbeddingModel, Vectors]:
        """Embed a query. Within a run, the vector is cached for the next search."""
        run = run_start(current_config())
        key = (run, hash(text))
        if (vector := self._query_vectors.get(key)) is None:
            [vector] = unit_vectors([self._call("embed_query", text)], 1)
            if run is not None:
                self._query_vectors.put(key, vector)
        return self._stored_model(len(vector)), vector

    @unlocked_cached_property
    def baseline(self) -> float:
        """The cosine of texts with nothing in common: about 0 for some models, .75 for others."""
        with suppress(Exception):  # A lookup table of precomputed vectors may lack these texts.
            count = len(_UNRELATED_TEXTS)
            rows = unit_vectors([self._call("embed_query", t) for t in _UNRELATED_TEXTS], count)
            pair_cosines = (rows @ rows.T)[np.triu_indices(count, 1)]
            return float(np.clip(pair_cosines.mean(), 0, 0.95))
        return 0.0

    def embed(self, texts: Mapping[int, Sequence[str]], progress: Progress) -> None:
        """Make and store vectors, given the texts of each item by its id."""
        ids = list(texts)
        for start in range(0, len(ids), _BATCH_SIZE):
            progress("Embedding", start, len(ids))
            batch = ids[start : start + _BATCH_SIZE]
            self._store({item_id: texts[item_id] for item_id in batch})

    def restore(self, model: EmbeddingModel, item_ids: Sequence[int]) -> Sequence[int]:
        """Load the items' vectors that an encrypted location has. Return the other items."""
        if self._cache is None:
            return item_ids
        restored: set[int] = set()
        for batch in batched(sorted(item_ids), _RESTORED_BATCH_SIZE):
            if by_item := self._cache.load(model, batch):
                with self._database.write(self._corpus.name) as tx:
                    vectors.add(tx, model, by_item)
                restored.update(by_item)
        return [item_id for item_id in item_ids if item_id not in restored]

    def catch_up(self, model: EmbeddingModel, item_ids: Sequence[int], progress: Progress) -> None:
        """Make the vectors that items lack. If some cannot be made, make the rest and raise."""
        errors, item_ids = [], self.restore(model, item_ids)
        for done in range(0, len(item_ids), _BACKLOG_BATCH_SIZE):
            progress("Embedding", done, len(item_ids))
            with self._database.read() as tx:
                texts = vectors.texts_to_embed(
                    tx, model, item_ids[done : done + _BACKLOG_BATCH_SIZE]
                )
            if not texts:
                continue
            try:
                self._store(texts)
            except Exception:
                errors += self._store_one_by_one(texts)
        if errors:
            raise errors[0]

    def _store_one_by_one(self, texts: Mapping[int, Sequence[str]]) -> list[Exception]:
        """Embed each item separately, so that one rejected text does not block the others."""
        errors, consecutive_failures = [], 0
        for item_id, item_texts in texts.items():
            try:
                self._store({item_id: item_texts})
                consecutive_failures = 0
            except Exception as error:
                consecutive_failures += 1
                if consecutive_failures == _MAX_CONSECUTIVE_FAILURES:
                    raise  # The model itself is probably down.
                errors.append(error)
        return errors

    def _store(self, texts: Mapping[int, Sequence[str]]) -> None:
        all_texts = [text for item_texts in texts.values() for text in item_texts]
        matrix = unit_vectors(self._call("embed_documents", all_texts), len(all_texts))
        model, rows = self._stored_model(matrix.shape[1]), iter(matrix)
        by_item = {item_id: [next(rows).tobytes() for _ in texts[item_id]] for item_id in texts}
        if self._cache:
            self._cache.save(model, by_item)
        with self._database.write(self._corpus.name) as tx:
            vectors.add(tx, model, by_item)

    def _stored_model(self, dimensions: int) -> EmbeddingModel:
        """Return the database's record of this model, and create it if there is none."""
        if dimensions not in self._models:
            name, probe = self._identity()
            if self._cache:
                # Its vectors are found by the probe's exact bytes, which differ between processors.
                probe = self._find_or_add(self._cache.location, name, dimensions, probe).probe
            self._models[dimensions] = self._find_or_add(self._database, name, dimensions, probe)
        return self._models[dimensions]

    def _find_or_add(
        self, database: Database, name: str, dimensions: int, probe: bytes
    ) -> EmbeddingModel:
        with database.read() as tx:
            if model := _find_model(tx, self._corpus, name, dimensions, probe):
                return model
        with database.write(self._corpus.name) as tx:
            model = _find_model(tx, self._corpus, name, dimensions, probe)
            return model or vectors.add_model(tx, self._corpus, name, dimensions, probe)

    def _identity(self) -> tuple[str, bytes]:
        """Return the model's name and probe. If it has no name, use its function's or class's."""
        for attribute in ("model", "model_name", "model_id"):
            if isinstance(name := getattr(self._embeddings, attribute, None), str):
                return name, b""
        probe = b""
        with suppress(Exception):  # A lookup table of precomputed vectors may lack this text.
            probe = unit_vectors([self._call("embed_query", _PROBE)], 1).tobytes()
        function = getattr(self._embeddings, "func", None)
        return getattr(function, "__qualname__", type(self._embeddings).__name__), probe

    def _call(self, method: str, argument: object) -> Any:
        if isinstance(self._embeddings, EmbeddingsLambda) and hasattr(self._embeddings, "afunc"):
            # This needs another thread, because the current one may be running an event loop.
            call = getattr(self._embeddings, f"a{method}")
            return call_with_timeout(None, lambda: asyncio.run(call(argument)))
        return getattr(self._embeddings, method)(argument)


def from_bytes(stored: Sequence[bytes]) -> Vectors:
    """Convert stored vectors to a matrix with one row for each."""
    return np.frombuffer(b"".join(stored), "<f4").reshape(len(stored), -1)


def unit_vectors(output: Any, count: int) -> Vectors:
    """Check that a model returned `count` vectors, and scale each to a length of 1."""
    rows = np.asarray(output, dtype=np.float32)
    if rows.ndim != 2 or len(rows) != count or not rows.size or not np.isfinite(rows).all():
        raise HiveMemError("the embedding model did not return a vector of numbers for each text")
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return np.asarray(rows / lengths, dtype="<f4")


def _find_model(
    tx: Transaction, corpus: Corpus, name: str, dimensions: int, probe: bytes
) -> EmbeddingModel | None:
    for model in vectors.list_models(tx, corpus):
        if (model.name, model.dimensions, len(model.probe)) != (name, dimensions, len(probe)):
            continue
        if model.probe == probe or np.dot(*from_bytes([model.probe, probe])) > _SAME_MODEL_COSINE:
            return model
    return None
