"""Imports run one way, and only `framework` knows Paddle's private modules."""

import ast
import re
from pathlib import Path

import nanwatch
from tests.support import python

PACKAGE = Path(nanwatch.__file__).parent
# A subpackage imports only from those before it.
ORDER = ["framework", "scan", "report", "diagnose", "doctor", "live", "comparison", "integrations", "commands"]


def imports():
    for path in PACKAGE.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield path.relative_to(PACKAGE), node.level, node.module or ""


def test_imports_run_one_way():
    pairs = {(path.parts[0], module.split(".")[0]) for path, level, module in imports() if level == 2}
    assert [(user, used) for user, used in pairs if used in ORDER and ORDER.index(used) > ORDER.index(user)] == []
    assert ("live", "diagnose") in pairs


def test_private_paddle_api_stays_in_framework():
    private = re.compile(
        r"paddle\.base|import _\w*C_ops|\bcore\.\w|\._(grad_ivar|place_str|inplace_version|buffers|accumulators)\b"
    )
    users = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py") if private.search(path.read_text())}
    assert users == {"framework"}


def test_importing_nanwatch_imports_neither_paddle_nor_a_toolkit():
    run = python("-c", "import sys, nanwatch.cli; print([name for name in sys.modules if name.startswith('paddle')])")
    assert run.stdout == "[]\n"


def test_a_healthy_run_does_not_import_rich():
    code = "import sys, paddle; had = 'rich' in sys.modules; import nanwatch; model = paddle.nn.Linear(2, 2)"
    code += "; nanwatch.attach(model); model(paddle.ones([2])).sum().backward(); print(had == ('rich' in sys.modules))"
    assert python("-c", code).stdout == "True\n"
