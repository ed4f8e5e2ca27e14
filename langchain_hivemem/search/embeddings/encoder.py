"""Running a sentence-transformers model: tokenizer, ONNX network, pooling and dense layers."""

import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime
import tokenizers
from numpy.typing import NDArray

from langchain_hivemem.errors import HiveMemError

Array = NDArray[np.float32]
Step = Callable[[Array], Array]

_MAX_TOKENS = 512
_BATCH_TOKENS = 512
_MAX_THREADS = 8
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_POOLINGS: dict[str, Step] = {
    "cls": lambda tokens: tokens[:, 0],
    "max": lambda tokens: tokens.max(axis=1),
    "mean": lambda tokens: tokens.mean(axis=1),
    "lasttoken": lambda tokens: tokens[:, -1],
}
_ACTIVATIONS: dict[str, Step] = {"Tanh": np.tanh, "Identity": lambda vectors: vectors}


class Encoder:
    """A loaded model that converts texts to unit vectors."""

    def __init__(self, folder: Path, onnx: Path) -> None:
        self._tokenize = _load_tokenizer(folder / "tokenizer.json", _max_tokens(folder))
        self._prompts = _read_prompts(folder)
        self._pools_prompt = _pooling_includes_prompt(folder)
        self._steps = list(_load_steps(folder)) or [_POOLINGS["mean"]]
        options = onnxruntime.SessionOptions()
        # A session without its own threads survives a fork. `encode` runs batches in parallel.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
        self._input_names = [entry.name for entry in self._session.get_inputs()]
        self._output_name = self._session.get_outputs()[0].name

    def encode(self, texts: list[str], role: Literal["query", "document"]) -> list[list[float]]:
        prompt = self._prompts[role]
        tokens = [self._tokenize(prompt + text) for text in texts]
        # Tokenizing the prompt alone adds an end token, which does not count as part of it.
        skipped_tokens = len(self._tokenize(prompt)) - 1 if prompt and not self._pools_prompt else 0
        run = partial(self._run, skipped_tokens)
        batches = list(_batch_by_length(tokens))
        inputs = [[tokens[position] for position in batch] for batch in batches]
        if len(batches) == 1:
            results = [run(inputs[0])]
        else:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads:
                results = list(threads.map(run, inputs))
        order = np.argsort([position for batch in batches for position in batch])
        vectors: list[list[float]] = np.concatenate(results)[order].tolist()
        return vectors

    def _run(self, skipped_tokens: int, batch: list[list[int]]) -> Array:
        ids = np.array(batch, dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        [vectors] = self._session.run(
            [self._output_name], {name: inputs[name] for name in self._input_names}
        )
        # A model whose output has two dimensions already includes its pooling and dense layers.
        if vectors.ndim == 3:
            vectors = vectors[:, min(skipped_tokens, vectors.shape[1] - 1) :]
            for step in self._steps:
                vectors = step(vectors)
        return _normalize(vectors)


def _load_tokenizer(file: Path, max_tokens: int) -> Callable[[str], list[int]]:
    """Return a function that converts a text to at most `max_tokens` ids, without padding."""
    library: Any = tokenizers  # The type stubs cover only the installed version's API.
    tokenizer = library.Tokenizer.from_file(str(file))
    if hasattr(library, "Truncation"):
        # tokenizers 1.x takes the options with each call.
        truncation = library.Truncation(max_tokens)
        encode = partial(tokenizer.compile().encode, padding=None, truncation=truncation)
    else:
        # tokenizers 0.x, which transformers and litellm require, keeps them in the tokenizer.
        tokenizer.no_padding()
        tokenizer.enable_truncation(max_tokens)
        encode = tokenizer.encode

    def tokenize(text: str) -> list[int]:
        ids: list[int] = encode(text[: max_tokens * 32].encode(errors="replace").decode()).ids
        return ids

    return tokenize


def _batch_by_length(tokens: list[list[int]]) -> Iterator[list[int]]:
    """Yield batches of the positions of equally long texts, so that no padding is needed."""
    by_length = sorted(range(len(tokens)), key=lambda position: len(tokens[position]))
    for length, group in groupby(by_length, key=lambda position: len(tokens[position])):
        positions, size = list(group), max(1, _BATCH_TOKENS // max(length, 1))
        yield from (positions[start : start + size] for start in range(0, len(positions), size))


def _read_config(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _max_tokens(folder: Path) -> int:
    trained_length = _read_config(folder / "sentence_bert_config.json").get("max_seq_length")
    tokenizer_limit = _read_config(folder / "tokenizer_config.json").get("model_max_length")
    return int(min(trained_length or tokenizer_limit or _MAX_TOKENS, _MAX_TOKENS))


def _read_prompts(folder: Path) -> dict[str, str]:
    """Return the prefixes for queries and documents. Each falls back to the default prompt."""
    config = _read_config(folder / "config_sentence_transformers.json")
    prompts, default = config.get("prompts") or {}, config.get("default_prompt_name")
    return {
        role: next((prompts[name] for name in (*names, default) if prompts.get(name)), "")
        for role, names in _PROMPT_NAMES.items()
    }


def _pooling_includes_prompt(folder: Path) -> bool:
    paths = (module["path"] for module in _read_config(folder / "modules.json"))
    configs = (_read_config(folder / path / "config.json") for path in paths)
    return all(
        config.get("include_prompt", True) or _pooling_mode(config) == "cls" for config in configs
    )


def _load_steps(folder: Path) -> Iterator[Step]:
    """Yield the layers that follow the transformer, in order."""
    for module in _read_config(folder / "modules.json"):
        kind, path = module["type"].rpartition(".")[2], folder / module["path"]
        if kind == "Pooling":
            yield _load_pooling(path)
        elif kind == "Dense":
            yield _load_dense(path)
        elif kind == "Normalize":
            yield _normalize
        elif kind != "Transformer":
            raise HiveMemError(f"{folder} has a {kind} module, which LocalEmbeddings cannot run")


def _pooling_mode(config: dict[str, Any]) -> str:
    # The mode is given by name, or by a flag such as "pooling_mode_cls_token".
    flags = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
    return config.get("pooling_mode") or "+".join(flag.split("_")[2] for flag in flags)


def _load_pooling(folder: Path) -> Step:
    if (mode := _pooling_mode(_read_config(folder / "config.json"))) not in _POOLINGS:
        raise HiveMemError(f"{folder} asks for {mode!r} pooling, which LocalEmbeddings cannot run")
    return _POOLINGS[mode]


def _load_dense(folder: Path) -> Step:
    from safetensors.numpy import load_file

    weights = load_file(folder / "model.safetensors")
    config = _read_config(folder / "config.json")
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise HiveMemError(f"{folder} asks for {name}, which LocalEmbeddings cannot run")
    matrix, bias = weights["linear.weight"].T, weights.get("linear.bias", 0)
    return lambda vectors: _ACTIVATIONS[name](vectors @ matrix + bias)


def _normalize(vectors: Array) -> Array:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), dtype=np.float32)
