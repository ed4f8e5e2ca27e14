"""What the model in a request says about itself, such as its name and the size of its context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.runnables import RunnableParallel, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase

from langchain_hivemem.compat.models import selected_model

# Azure's model name is optional, and a Bedrock model's id may be an ARN.
_NAME_FIELDS = ("base_model_id", "model_name", "model", "model_id", "deployment_name")
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")


@dataclass(frozen=True)
class BoundModel:
    """A chat model, and the keyword arguments that it will be called with."""

    model: object
    settings: Mapping[str, Any]
    fallbacks: Sequence["BoundModel"] = ()

    @classmethod
    def of(cls, model: object, settings: Mapping[str, Any]) -> "BoundModel":
        """Look through what `bind_tools`, `with_structured_output` and fallbacks have built."""
        fallbacks: list[BoundModel] = []
        while True:
            if isinstance(model, RunnableBindingBase):
                settings, model = {**model.kwargs, **settings}, model.bound
            elif isinstance(model, RunnableSequence):
                model = model.first
            elif isinstance(model, RunnableWithFallbacks):
                fallbacks += [cls.of(fallback, settings) for fallback in model.fallbacks]
                model = model.runnable
            elif isinstance(model, RunnableParallel) and "raw" in model.steps__:
                model = model.steps__["raw"]
            elif (selected := selected_model(model)) is not None:
                model = selected
            else:
                return cls(model, settings, fallbacks)


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a chat model that shape its prompt. The default is an unknown model."""

    name: str | None = None
    max_prompt_tokens: int | None = None
    """The model's context, less some room for the reply."""
    cache_control: Mapping[str, Any] | None = None
    """The setting that makes Claude's client add a cache breakpoint at the end of the request."""

    @classmethod
    def of(cls, bound: BoundModel) -> "ModelInfo":
        fields, settings = getattr(bound.model, "__dict__", {}), bound.settings
        options = {**fields, **_mapping(fields.get("model_kwargs")), **settings}
        options.update(_mapping(settings.get("options")))  # Ollama's
        profile = _mapping(fields.get("profile"))
        names = (settings.get("model"), *map(fields.get, _NAME_FIELDS))
        name = next((name for name in names if name and isinstance(name, str)), None)
        info = cls(
            name=name,
            max_prompt_tokens=_max_prompt_tokens(profile, options),
            cache_control=_mapping(options.get("cache_control")) or None,
        )
        return info._with_fallbacks([cls.of(fallback) for fallback in bound.fallbacks])

    def _with_fallbacks(self, others: Sequence["ModelInfo"]) -> "ModelInfo":
        """Describe a model that sends the same prompt to `others` if it fails."""
        limits = filter(None, (info.max_prompt_tokens for info in (self, *others)))
        return replace(self, max_prompt_tokens=min(limits, default=None))


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _max_prompt_tokens(profile: Mapping[str, Any], options: Mapping[str, Any]) -> int | None:
    contexts = _positive(profile.get("max_input_tokens"), options.get("num_ctx"))
    if not (context := min(contexts, default=None)):
        return None
    # Most models count their reply against the same context.
    reply = min(_positive(*map(options.get, _OUTPUT_LIMITS)), default=context // 8)
    return context - min(reply, context // 4)


def _positive(*values: object) -> list[int]:
    return [value for value in values if isinstance(value, int) and value > 0]
