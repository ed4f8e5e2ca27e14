"""Namespaces as they are stored and matched."""

from collections.abc import Iterable

from langgraph.store.base import InvalidNamespaceError, ListNamespacesOp, MatchCondition

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.utils.text import from_stored, to_stored

Namespace = tuple[str, ...]

_MAX_PATH_BYTES = 2500  # An entry of a PostgreSQL index holds about 2,700.


class NamespaceError(ArgumentError, InvalidNamespaceError):
    """A namespace that LangGraph's stores do not allow."""


def check(namespace: Namespace, *, writing: bool = False) -> None:
    if not isinstance(namespace, tuple | list):
        raise NamespaceError(f'a namespace is a tuple such as ("users", "1"), not {namespace!r}')
    for label in namespace:
        if not isinstance(label, str) or not label or "." in label or "\0" in label:
            raise NamespaceError(
                f"the namespace {namespace!r} holds {label!r}; "
                "a label must be text that is not empty and has no period or NUL"
            )
    if not writing:
        return
    if not namespace or namespace[0] == "langgraph":
        raise NamespaceError(f'the namespace {namespace!r} needs a first label, not "langgraph"')
    if (size := len(to_path(namespace))) > _MAX_PATH_BYTES:
        raise NamespaceError(f"a namespace is {size:,} bytes; the limit is {_MAX_PATH_BYTES:,}")


def to_path(namespace: Namespace) -> bytes:
    # With a period after the last label too, ("user", "1") is no prefix of ("user", "12").
    return to_stored("".join(f"{label}." for label in namespace))


def from_path(path: bytes) -> Namespace:
    return tuple(from_stored(path).split(".")[:-1])


def fixed_prefix(op: ListNamespacesOp) -> Namespace:
    """Return labels that every namespace listed by `op` starts with."""
    paths = (tuple(each.path) for each in op.match_conditions or () if each.match_type == "prefix")
    path = next(paths, ())
    return path[: path.index("*")] if "*" in path else path


def listed(namespaces: Iterable[Namespace], op: ListNamespacesOp) -> list[Namespace]:
    matching = {
        namespace[: op.max_depth]
        for namespace in namespaces
        if all(_matches(namespace, condition) for condition in op.match_conditions or ())
    }
    return sorted(matching)[op.offset : op.offset + op.limit]


def _matches(namespace: Namespace, condition: MatchCondition) -> bool:
    step = 1 if condition.match_type == "prefix" else -1
    pairs = zip(namespace[::step], condition.path[::step], strict=False)
    return len(namespace) >= len(condition.path) and all(want in ("*", got) for got, want in pairs)
