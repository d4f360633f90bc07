"""Imports go one way between folders and inside them, wherever in a file they stand."""

import ast
import graphlib
import re
from pathlib import Path

import fx_samepad

PACKAGE = Path(fx_samepad.__file__).parent
PARTS = (
    "__init__ frames allowed refusals modes arguments symbolic variables paths merge proof".split()
)


def imported_files(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            home = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for candidate in (home, *(home / alias.name for alias in node.names)):
                if candidate.with_suffix(".py").exists():
                    yield candidate.with_suffix(".py")


def test_no_import_circles():
    imports = {path: set(imported_files(path)) for path in PACKAGE.rglob("*.py")}
    assert any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()


def test_each_part_of_capture_imports_only_from_those_below_it():
    capture = PACKAGE / "capture"

    def level(path):
        return PARTS.index(path.relative_to(capture).with_suffix("").parts[0])

    for path in capture.rglob("*.py"):
        for imported in imported_files(path):
            assert capture not in imported.parents or level(imported) <= level(path), path


def test_imports_go_one_way():
    order = (
        "core errors locking trees tabulated report options nn graph axes mirror chunks rewrite "
        "introspection capture copying verification modules tracing streams pipeline integrations "
        "explaining api cli migration __init__ __main__"
    ).split()
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    assert order.index(name.split(".")[0]) < order.index(parts[0]), path
            elif isinstance(node, ast.Import | ast.ImportFrom) and parts[0] == "core":
                assert "torch" not in ast.unparse(node), path


def test_no_file_reads_opcodes():
    marks = re.compile(r"import (dis|opcode)\b|co_code\b|settrace")
    assert [path.name for path in PACKAGE.rglob("*.py") if marks.search(path.read_text())] == []
