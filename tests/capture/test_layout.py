"""Imports go one way inside capture/ and modules/ too, wherever in a file they stand."""

import ast
import graphlib
from pathlib import Path

import pytest

import fx_samepad

PACKAGE = Path(fx_samepad.__file__).parent
PARTS = "__init__ introspection refusals guards symbolic variables paths merge proof".split()


def imported_files(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            home = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for candidate in (home, *(home / alias.name for alias in node.names)):
                if candidate.with_suffix(".py").exists():
                    yield candidate.with_suffix(".py")


@pytest.mark.parametrize("folder", ["capture", "modules", "migration"])
def test_no_import_circles(folder):
    imports = {path: set(imported_files(path)) for path in (PACKAGE / folder).rglob("*.py")}
    assert any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()


def test_each_part_imports_only_from_those_below_it():
    capture = PACKAGE / "capture"

    def level(path):
        return PARTS.index(path.relative_to(capture).with_suffix("").parts[0])

    for path in capture.rglob("*.py"):
        for imported in imported_files(path):
            assert capture not in imported.parents or level(imported) <= level(path), path
