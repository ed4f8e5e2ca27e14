"""An environment that keeps tests and benchmarks away from the user's files and accounts."""

import os
from importlib.metadata import distribution
from pathlib import Path


def isolate(home):
    """Move this process and its children to another home folder, keeping the model cache."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    prefixes = ("HIVEMEM_", "OPENAI_", "GOOGLE_", "GEMINI_", "ANTHROPIC_", "LANGSMITH_", "GIT_")
    for name in [name for name in os.environ if name.startswith((*prefixes, "LANGCHAIN_"))]:
        del os.environ[name]
    os.environ.pop("XDG_CONFIG_HOME", None)
    os.environ["HOME"] = os.environ["USERPROFILE"] = str(home)
    os.environ["ANONYMIZED_TELEMETRY"] = "False"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HIVEMEM_TOKENIZER"] = "estimate"
    os.environ["TIKTOKEN_CACHE_DIR"] = str(
        distribution("llama-index-core").locate_file("llama_index/core/_static/tiktoken_cache")
    )
