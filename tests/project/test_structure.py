"""Imports run one way, and only `framework` knows Paddle's private modules."""

import ast
import importlib.util
import re
from pathlib import Path

import nanwatch
from tests.support import python

PACKAGE = Path(nanwatch.__file__).parent
# Each imports only from those after it.
ORDER = """
    __main__ cli commands __init__ api integrations comparison guard doctor diagnose replay capture scan framework
    settings report watch options storage fault core native messages errors version
""".split()  # noqa: SIM905


def imports_in(path):
    """Whole dotted names, relative or absolute, at the top of the file or in a function."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    pending = [ast.parse(path.read_text(encoding="utf-8"))]
    for node in pending:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and getattr(node.test, "id", None) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


def imports():
    for path in PACKAGE.rglob("*.py"):
        user = Path(path.relative_to(PACKAGE).parts[0]).stem
        yield from ((user, name.split(".")) for name in imports_in(path))


def test_imports_run_one_way():
    pairs = {(user, name[1]) for user, name in imports() if name[0] == "nanwatch"}
    assert [(user, used) for user, used in pairs if ORDER.index(used) < ORDER.index(user)] == []
    assert {("guard", "diagnose"), ("api", "options")} <= pairs


def test_nothing_from_the_reports_down_imports_paddle():
    users = {user for user, name in imports() if name[0] == "paddle"}
    assert max(users, key=ORDER.index) == "framework"


def test_private_paddle_api_stays_in_framework():
    names = "grad_ivar|place_str|inplace_version|buffers|parameters|sub_layers|accumulators"
    private = re.compile(rf"paddle\.base|import _\w*C_ops|(?<!\.)\bcore\.\w|(?<!self)\._({names})\b")
    users = {
        path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py") if private.search(path.read_text("utf-8"))
    }
    assert users == {"framework"}


def test_importing_nanwatch_imports_neither_paddle_nor_a_toolkit():
    run = python("-c", "import sys, nanwatch.cli; print([name for name in sys.modules if name.startswith('paddle')])")
    assert run.stdout == "[]\n"


def test_a_healthy_run_does_not_import_rich():
    code = "import sys, paddle; had = 'rich' in sys.modules; import nanwatch; model = paddle.nn.Linear(2, 2)"
    code += "; nanwatch.attach(model); model(paddle.ones([2])).sum().backward(); print(had == ('rich' in sys.modules))"
    assert python("-c", code).stdout == "True\n"
