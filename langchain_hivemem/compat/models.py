"""Building a pydantic model from values that were validated before, faster than pydantic can."""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

from langchain_core.messages import HumanMessage
from pydantic import BaseModel

Values = dict[str, Any]
Builder = Callable[[Any, Values, Values | None], Any]
"""Takes a model's class, all of its fields, and its extra values."""

_SLOTS = ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__")


def validating(cls: Any, fields: Values, extra: Values | None) -> Any:
    return cls(**fields | (extra or {}))


def _setting_slots() -> Builder:
    """Return a builder that does only what pydantic's own constructor ends by doing."""
    set_fields, set_extra, set_names, set_private = (vars(BaseModel)[s].__set__ for s in _SLOTS)
    new = object.__new__

    def build(cls: Any, fields: Values, extra: Values | None) -> Any:
        model = new(cls)
        set_fields(model, fields)
        set_extra(model, extra)
        set_names(model, {*fields, *extra} if extra else set(fields))
        set_private(model, None)
        return model

    return build


def fastest() -> tuple[Builder, Callable[[Any], Values | None]]:
    """Return the quickest ways that work here to build a message, and to read its extra values."""
    with suppress(Exception):
        build, sample = _setting_slots(), HumanMessage("text", id="1", more=2)
        given = (HumanMessage, dict(vars(sample)), {"more": 2})
        has_no_other_slot = set(BaseModel.__slots__) == set(_SLOTS)
        if has_no_other_slot and build(*given).__getstate__() == validating(*given).__getstate__():
            return build, attrgetter("__pydantic_extra__")
    return validating, attrgetter("model_extra")
