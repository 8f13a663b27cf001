"""Rules on the package's shape that the import contracts in pyproject.toml cannot state."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import qexport
from qexport.runners.table import RUNNERS

PACKAGE = Path(qexport.__file__).parent
ROLES = {"__init__.py", "records.py", "loading.py"}
NAMES = {*RUNNERS, *(runner.program for runner in RUNNERS.values())}
RUNNER_CLASSES = {type(runner).__name__ for runner in RUNNERS.values()}


def outside_runners(pattern):
    return [path for path in PACKAGE.rglob(pattern) if PACKAGE / "runners" not in path.parents]


def names_a_runner(node):
    parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return any(isinstance(part, ast.Constant) and part.value in NAMES for part in parts)


def is_branch(node):
    match node:
        case ast.Compare(left=left, comparators=others):
            return any(map(names_a_runner, [left, *others]))
        case ast.Subscript(value=table, slice=key):
            # QNN's own version is kept under the name that its layout has too.
            return names_a_runner(key) and not ast.unparse(table).endswith("versions")
        case ast.Dict(keys=keys):
            return sum(map(names_a_runner, keys)) > 1
        case ast.MatchValue(value=value):
            return names_a_runner(value)
        case ast.Attribute(attr=name) | ast.alias(name=name):
            return name in {*RUNNERS, *RUNNER_CLASSES}
    return False


def branches(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_branch(node)]


@pytest.mark.parametrize(
    "source",
    [
        "plan.layout == 'generic'",
        "plan.layout not in ('qnn',)",
        "runner.program != 'llama_main'",
        "RUNNERS['qnn']",
        "{'qnn': 100, 'generic': 1}",
        "match layout:\n case 'qnn': pass",
        "layout.generic",
        "from qexport.runners.generic import GenericRunner",
    ],
)
def test_a_planted_branch_is_found(source):
    assert branches(source)


def test_no_module_outside_runners_branches_on_the_runner():
    found = {str(path): branches(path.read_text(encoding="utf-8")) for path in outside_runners("*.py")}
    assert found and not {path: lines for path, lines in found.items() if lines}


def test_no_page_outside_runners_branches_on_the_runner():
    naming = re.compile(rf"""\{{[{{%][^}}]*(["']({"|".join(NAMES)})["']|\.layout\b)""")
    assert naming.search('{% if settings.mode == "kv" or kind == "generic" %}')
    pages = outside_runners("*.jinja")
    assert pages and not [page for page in pages if naming.search(page.read_text(encoding="utf-8"))]


def test_a_file_name_occurs_twice_only_for_one_role():
    files = [path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {name for name, count in Counter(path.name for path in files).items() if count > 1} <= ROLES
