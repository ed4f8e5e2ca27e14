"""What the model in a request says about itself: its name, its context and how it caches."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from langchain_core.runnables import RunnableParallel, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase

from langchain_hivemem.compat.runs import selected_model

CacheFormat = Literal["openai", "claude", "bedrock", "converse"]
"""The API whose cache breakpoints a client sends. The last two are Bedrock's, for Claude."""

# For a model whose profile does not say whether it accepts breakpoints. Earlier ones reject them.
_GPT_WITH_BREAKPOINTS = re.compile(r"gpt-(?:5\.[6-9]|[6-9])")
_CLAUDE_WITH_BREAKPOINTS = re.compile(r"claude-(?!\d|v\d|instant)")
# Earlier models charge a quarter or half of the price for cached tokens, and "pro" ones all of it.
_GPT_WITH_CHEAP_CACHE = re.compile(r"gpt-[5-9](?!.*-pro)")
_LARGE_HOSTED_MODEL = re.compile(r"gpt-\d|\bo\d|claude|gemini")
# Azure's model name is optional, and a Bedrock model's id may be an ARN.
_NAME_FIELDS = ("base_model_id", "model_name", "model", "model_id", "deployment_name", "model_path")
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
    has_cheap_cache: bool = False
    """Whether a repeated start of a prompt is known to cost about a tenth of the price."""
    cache_format: CacheFormat | None = None
    """None if no breakpoints should be added."""
    cache_control: Mapping[str, Any] | None = None
    """The setting that makes Claude's client add a cache breakpoint at the end of the request."""

    @property
    def may_be_small(self) -> bool:
        """Whether it has a name, and is not from one of the large hosted families."""
        return bool(self.name and not _LARGE_HOSTED_MODEL.search(self.name.lower()))

    @classmethod
    def of(cls, bound: BoundModel) -> "ModelInfo":
        fields, settings = getattr(bound.model, "__dict__", {}), bound.settings
        options = {**fields, **_mapping(fields.get("model_kwargs")), **settings}
        options.update(_mapping(settings.get("options")))  # Ollama's
        profile = _mapping(fields.get("profile"))
        names = (settings.get("model"), *map(fields.get, _NAME_FIELDS))
        name = next((name for name in names if name and isinstance(name, str)), None)
        lowercase = (name or "").lower()
        cache_format = _cache_format(bound.model, lowercase, profile, options)
        info = cls(
            name=name,
            max_prompt_tokens=_max_prompt_tokens(profile, options),
            has_cheap_cache=bool(cache_format or _caches_implicitly(lowercase, profile, options)),
            cache_format=cache_format,
            cache_control=_mapping(options.get("cache_control")) or None,
        )
        return info._with_fallbacks([cls.of(fallback) for fallback in bound.fallbacks])

    def _with_fallbacks(self, others: Sequence["ModelInfo"]) -> "ModelInfo":
        """Describe a model that sends the same prompt to `others` if it fails."""
        limits = filter(None, (info.max_prompt_tokens for info in (self, *others)))
        info = replace(self, max_prompt_tokens=min(limits, default=None))
        if all(other.cache_format == self.cache_format for other in others):
            return info
        # One provider rejects another's breakpoints.
        return replace(info, has_cheap_cache=False, cache_format=None)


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


def _caches_implicitly(name: str, profile: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    is_off = profile.get("cache") is False or _is_explicit_mode(options)
    return bool(_GPT_WITH_CHEAP_CACHE.search(name)) and not is_off


def _is_explicit_mode(options: Mapping[str, Any]) -> bool:
    """Return whether the user has chosen to place all of OpenAI's breakpoints."""
    return _mapping(options.get("prompt_cache_options")).get("mode") == "explicit"


def _cache_format(
    model: object, name: str, profile: Mapping[str, Any], options: Mapping[str, Any]
) -> CacheFormat | None:
    # The classes are matched by name, because their packages may not be installed.
    classes = {cls.__name__ for cls in type(model).__mro__}

    def accepts_breakpoints(family: re.Pattern[str]) -> bool:
        if (cache := profile.get("cache")) is None:
            return bool(family.search(name))
        return bool(_mapping(cache).get("explicit"))

    if "BaseChatOpenAI" in classes:
        # The Codex backend rejects breakpoints.
        if _is_explicit_mode(options) or any("Codex" in cls for cls in classes):
            return None
        return "openai" if "gpt" in name and accepts_breakpoints(_GPT_WITH_BREAKPOINTS) else None
    control = _mapping(options.get("cache_control"))
    if not (control or accepts_breakpoints(_CLAUDE_WITH_BREAKPOINTS)):
        return None
    if classes & {"ChatAnthropic", "ChatAnthropicVertex"}:
        return "claude"
    if "claude" not in name or not classes & {"ChatBedrock", "ChatBedrockConverse"}:
        return None
    if "ChatBedrockConverse" in classes or options.get("beta_use_converse_api"):
        return "converse"
    # `ChatBedrock` drops a block's `ttl`, and Claude rejects a short lifetime before a long one.
    return None if control.get("ttl") == "1h" else "bedrock"
