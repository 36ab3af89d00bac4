"""The plan of `cli/`: who may import whom, and who may know what."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

from gaugelab import cli

ROOT = Path(cli.__file__).parent
SOURCES = {
    ".".join(("cli", *path.relative_to(ROOT).with_suffix("").parts)): path.read_text("utf-8")
    for path in ROOT.rglob("*.py")
}


def imports(module):
    """The modules of `cli/` that one of them imports, inside functions too."""
    package = f"gaugelab.{module.rpartition('.')[0]}"
    nodes = (n for n in ast.walk(ast.parse(SOURCES[module])) if isinstance(n, ast.ImportFrom))
    names = (resolve_name("." * n.level + (n.module or ""), package) for n in nodes)
    return {name.removeprefix("gaugelab.") for name in names} & SOURCES.keys()


def test_there_is_no_cycle_and_each_folder_imports_only_those_before_it():
    graph = {module: imports(module) for module in SOURCES}
    assert "cli.runs.command" in graph["cli.main"]
    TopologicalSorter(graph).prepare()
    for folder, later in (
        ("inference", "comparisons|sweeps|reports|main"),
        ("runs", "inference|comparisons|sweeps|reports|main"),
        ("comparisons", "sweeps|reports|main"),
        ("sweeps", "reports|main"),
    ):
        used = {name for module in graph if f".{folder}." in module for name in graph[module]}
        assert not [name for name in used if re.match(rf"cli\.({later})", name)]


def test_lightnings_private_parts_are_used_in_one_file():
    private = r"fit_loop|val_check_batch|rank_zero_only|\b(trainer|strategy|averaging)\._[a-z]"
    assert [name for name, text in SOURCES.items() if re.search(private, text)] == [
        "cli.lightning_internals"
    ]


def test_no_task_is_named():
    tasks = r"(?i)ordinal|grok|jepa|ablation|latent|zero.shot|unseen|spectrum|top.?5"
    assert [name for name, text in SOURCES.items() if re.search(tasks, text)] == []
