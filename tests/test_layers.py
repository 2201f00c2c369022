"""Imports point one way, as the table in docs/architecture.md says."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imports():
    """Each module or package directly in steerx, with the others that it imports."""
    found = {}
    for path in (ROOT / "steerx").rglob("*.py"):
        names = found.setdefault(path.relative_to(ROOT).parts[1].removesuffix(".py"), set())
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "steerx":
                names.update(node.module.split(".")[1:2] or [alias.name for alias in node.names])
    own = {name for name in found if not name.startswith("__")}
    return {name: found[name] & own - {name} for name in own}


def test_imports_point_down_the_table():
    table = (ROOT / "docs/architecture.md").read_text("utf-8").split("\n\n")[2].splitlines()[2:]
    layer = {name: at for at, row in enumerate(table) for name in re.findall(r"`(\w+)", row.split("|")[1])}
    graph = imports()
    assert set(TopologicalSorter(graph).static_order()) == layer.keys()  # and there is no cycle
    assert [(name, other) for name in graph for other in graph[name] if layer[other] < layer[name]] == []
