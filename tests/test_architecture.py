"""Rules about the source as a whole. import-linter checks the order of the packages."""

import ast
import graphlib
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
PACKAGES = ("impasto", "impasto_backends", "impasto_installers", "impasto_system")


def test_no_module_is_part_of_an_import_cycle():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # The sorter raises CycleError, with the modules of the cycle.
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_only_the_terminal_words_a_command():
    """Elsewhere an error carries an action, or the window would show a shell command."""
    found = set()
    for top in ("app", "backends", "installers/impasto_installers"):
        for file in (ROOT / top).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
            if file.parent.name != "cli" and any("`impasto " in str(text) for text in texts):
                found.add(file.relative_to(ROOT).as_posix())
    # It speaks to a terminal, when the window cannot open.
    assert found == {"app/impasto/gui/launch.py"}
