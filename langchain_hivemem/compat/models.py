"""Private details of LangChain's configurable chat models."""

from contextlib import suppress
from typing import Any

from langchain_core.runnables.configurable import DynamicRunnable

from langchain_hivemem.compat.runs import current_config


def selected_model(model: Any) -> object:
    """Return the model that the current config selects, or None if `model` is not configurable."""
    # If it cannot be created, calling it raises the same error, which a fallback may handle.
    with suppress(Exception):
        if isinstance(model, DynamicRunnable):
            return model.prepare(current_config())[0]
        if type(model).__name__ == "_ConfigurableModel":  # What `init_chat_model` returns.
            return model._model(current_config())
    return None
