"""The survey of a JSON column, whose values may be lists and objects."""

from collections.abc import Sequence
from typing import Any

from langchain_hivemem.tables.names import bound, distinct_names, literal, quoted, sql_name
from langchain_hivemem.tables.outline import Column
from langchain_hivemem.tables.survey import Conversion, Style, Survey

_MAX_FIELDS = 100
_MAX_DEPTH = 6


class Number(str):
    """A JSON number as it was written, which tells it from a number in quotes."""


class NestedSurvey:
    """What has been seen of a JSON value so far. In SQL, a list or an object is its JSON text."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type] = set()
        self._scalars = Survey()
        self._item: NestedSurvey | None = None
        self._fields: dict[str, NestedSurvey] = {}

    def see(self, values: Sequence[Any]) -> None:
        self._kinds |= set(map(type, values)) - {type(None)}
        if self._is_scalar():
            self._scalars.see(str(one).lower() if isinstance(one, bool) else one for one in values)
        elif self._kinds == {list} and self._depth < _MAX_DEPTH:
            self._item = self._item or NestedSurvey(self._depth + 1)
            self._item.see([item for value in values if value for item in value])
        elif self._kinds == {dict} and self._depth < _MAX_DEPTH:
            see_objects(self._fields, list(filter(None, values)), self._depth + 1, _MAX_FIELDS)

    def is_json(self) -> bool:
        """Say whether its values are too unlike each other for any type but JSON."""
        is_list = self._kinds == {list} and self._item is not None
        is_struct = self._kinds == {dict} and 0 < len(self._fields) <= _MAX_FIELDS
        return not (self._is_scalar() or is_list or is_struct)

    def unsettled(self, cell: str, surveys: list[Survey]) -> list[str]:
        """As `Survey.unsettled`, for every scalar inside the value."""
        if self._is_scalar():
            return self._scalars.unsettled(cell, surveys)
        if self.is_json():
            return []
        inner = f"inner{self._depth}"
        if self._item:
            return [
                f"flatten(list_transform({self._items(cell)}, lambda {inner}: {entries}))"
                for entries in self._item.unsettled(inner, surveys)
            ]
        texts, cells = members(self._fields, cell, inner)
        lists = [
            entries
            for field, member in zip(self._fields.values(), cells, strict=True)
            for entries in field.unsettled(member, surveys)
        ]
        return [bound(texts, inner, f"flatten([{', '.join(lists)}])")] if lists else []

    def decide(self, name: str, cell: str, style: Style) -> Conversion:
        if self._is_scalar():
            return self._scalars.decide(name, cell, style, in_quotes=self._kinds == {str})
        if self.is_json():
            return Conversion(Column("JSON"), f"CAST(nullif({cell}, 'null') AS JSON)")
        inner = f"inner{self._depth}"
        if self._item:
            item = self._item.decide(f"{name}[1]", inner, style)
            sql = f"list_transform({self._items(cell)}, lambda {inner}: {item.sql})"
            return Conversion(Column(f"{item.column.type}[]", item.column.doubt), sql)
        texts, cells = members(self._fields, cell, inner)
        types, values, doubts = [], [], []
        names = distinct_names(list(self._fields))
        for own, survey, member in zip(names, self._fields.values(), cells, strict=True):
            field = survey.decide(f"{name}.{sql_name(own)}", member, style)
            types.append(f"{sql_name(own)} {field.column.type}")
            values.append(f"{quoted(own)} := {field.sql}")
            if field.column.doubt:
                doubts.append(f"has a field {sql_name(own)} that {field.column.doubt}")
        struct = bound(texts, inner, f"struct_pack({', '.join(values)})")
        column = Column(f"STRUCT({', '.join(types)})", next(iter(doubts), None))
        return Conversion(column, f"CASE WHEN {cell} IS NOT NULL THEN {struct} END")

    def _is_scalar(self) -> bool:
        return not self._kinds & {list, dict}

    def _items(self, cell: str) -> str:
        extract = "json_extract" if self._item and self._item.is_json() else "json_extract_string"
        return f"{extract}({cell}, '$[*]')"


def see_objects(
    fields: dict[str, NestedSurvey], objects: list[dict[str, Any]], depth: int, limit: int
) -> None:
    """Show each key's values to its survey, until there are more keys than `limit`."""
    for key in dict.fromkeys(key for one in objects for key in one):
        if len(fields) > limit:
            return
        if key not in fields:
            fields[key] = NestedSurvey(depth)
        fields[key].see([one.get(key) for one in objects])


def members(fields: dict[str, NestedSurvey], cell: str, name: str) -> tuple[str, list[str]]:
    """Return the SQL that lists an object's members, and that of each once the list is `name`."""
    pointers = [literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in fields]
    cells = [
        f"json_extract({cell}, {pointer})" if field.is_json() else f"{name}[{position}]"
        for position, (pointer, field) in enumerate(zip(pointers, fields.values(), strict=True), 1)
    ]
    return f"json_extract_string({cell}, [{', '.join(pointers)}])", cells
