"""The layout that CONTRIBUTING.md describes."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import langchain_hivemem

PACKAGE = Path(langchain_hivemem.__file__).parent
# From the top down. Those in one set may not import each other.
LAYERS = [
    {"cli"},
    {"mcp"},
    {"__init__"},
    {"hive", "migration"},
    {"explanation", "forgetting", "retriever"},
    {"history", "checkpoints", "notes", "task_memory"},
    {"store"},
    {"recall"},
    {"prompt"},
    {"conversations", "transfer"},
    {"tables"},
    {"documents"},
    {"search"},
    {"messages"},
    {"core"},
    {"database"},
    {"settings"},
    {"utils"},
    {"compat"},
    {"errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
TREES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_text()
    )
    for file in PACKAGE.rglob("*.py")
}


def nodes(module, kind):
    return (node for node in ast.walk(TREES[module]) if isinstance(node, kind))


def imported_by(module):
    """Every import counts, also one in a function or under TYPE_CHECKING."""
    for node in nodes(module, ast.ImportFrom):
        assert node.level == 0, module
        package, _, source = node.module.partition(".")
        for alias in node.names if package == PACKAGE.name else ():
            submodule = f"{source}.{alias.name}".lstrip(".")
            yield submodule if submodule in TREES else source or "__init__"


def test_imports_point_down():
    pairs = {(m.split(".")[0], other.split(".")[0]) for m in TREES for other in imported_by(m)}
    assert ("notes", "store") in pairs
    assert {(a, b) for a, b in pairs if a != b and DEPTH[a] >= DEPTH[b]} == set()


def test_there_is_no_import_circle():
    order = TopologicalSorter({module: set(imported_by(module)) for module in TREES}).static_order()
    assert set(order) == set(TREES)


def test_no_two_classes_share_a_name():
    names = Counter(node.name for module in TREES for node in nodes(module, ast.ClassDef))
    assert [name for name in names if names[name] > 1 and name[0] != "_"] == []


def private_names_defined(module):
    for node in nodes(module, ast.FunctionDef | ast.Attribute):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self":
            yield node.attr


def private_names_used(module):
    for node in nodes(module, ast.ImportFrom):
        names = [*node.module.split("."), *(alias.name for alias in node.names)]
        yield from (name for name in names if re.match("_[A-Za-z]", name))
    for node in nodes(module, ast.Attribute):
        is_inherited = getattr(node.value, "id", "") in ("self", "cls")
        if re.match("_[A-Za-z]|__pydantic", node.attr) and not is_inherited:
            yield node.attr
    for node in nodes(module, ast.Constant):
        # The compression dictionary is stored data, which no library has to match.
        if str(node.value).startswith("__pregel") and module != "utils.compression":
            yield node.value


def test_only_compat_uses_the_private_names_of_other_libraries():
    outside_compat = [module for module in TREES if not module.startswith("compat")]
    allowed = {"_exit", *(name for m in outside_compat for name in private_names_defined(m))}
    used = {module: set(private_names_used(module)) - allowed for module in TREES}
    assert used["compat.tools"]
    assert {module: used[module] for module in outside_compat if used[module]} == {}
