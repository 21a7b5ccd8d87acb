"""Imports run one way, each piece of state has one owner, and only `framework` knows Paddle's private modules."""

import ast
import re
from pathlib import Path

import nanwatch
from tests.project import sources
from tests.support import python

PACKAGE = Path(nanwatch.__file__).parent
MODULES = sources.modules_in(PACKAGE)
# Each imports only from those after it.
ORDER = """
    __main__ cli commands __init__ api integrations auditing comparison guard doctor diagnose replay capture scan
    framework settings report watch options storage fault core native messages errors version
""".split()  # noqa: SIM905


def imports():
    """Yield each importing package or top-level module, with the parts of a name that it imports."""
    for module, tree in MODULES.items():
        for name in sources.imports_in(module, tree):
            yield module.split(".")[1], name.split(".")


def parsed(**texts):
    return {f"package.{name}": ast.parse(text) for name, text in texts.items()}


def test_imports_run_one_way():
    pairs = {(user, name[1]) for user, name in imports() if name[0] == "nanwatch"}
    upwards = {(user, used) for user, used in pairs if ORDER.index(used) < ORDER.index(user)}
    assert upwards == {("errors", "fault")}  # for an annotation only: a NonFiniteError has a Fault
    assert {("guard", "diagnose"), ("api", "options")} <= pairs


def test_no_module_is_in_a_cycle_of_imports():
    assert sources.modules_in_cycles(sources.import_graph(MODULES)) == []


def test_a_cycle_is_found_even_if_it_is_only_for_annotations():
    modules = parsed(a="from .b import B", b="if TYPE_CHECKING:\n    from . import a", c="from . import a")
    assert sources.modules_in_cycles(sources.import_graph(modules)) == ["package.a", "package.b"]


def test_integrations_see_only_the_handle_of_the_guard():
    used = {tuple(name[1:3]) for user, name in imports() if user == "integrations" and name[0] == "nanwatch"}
    inner = {parts for parts in used if parts[0] in ("guard", "diagnose", "replay", "capture", "scan")}
    assert inner == {("guard", "handle")}


def test_only_the_module_of_a_class_changes_its_attributes():
    """A Fault is the exception. It is a report, and each stage fills in its own part."""
    fields_of_a_fault = sources.attributes_declared_in(MODULES["nanwatch.fault"])
    assert sources.foreign_writes(MODULES, open_to_all=fields_of_a_fault) == []


def test_each_way_to_change_the_state_of_another_module_is_found():
    owner = "class Model:\n    def __init__(self):\n        self.count = 0\n        self.seen = []"
    other = "model.count += 1\nmodel.seen.append(1)\nmodel.seen[0] = 1\nprint(model.count)\ntensor.grad = None"
    found = sources.foreign_writes(parsed(owner=owner, other=other))
    assert sorted(place.split()[0] for place in found) == ["package.other:1", "package.other:2", "package.other:3"]


def test_only_native_knows_which_core_is_in_use():
    users = [module for module, tree in MODULES.items() if "_compiled" in re.findall(r"\w+", ast.dump(tree))]
    assert users == ["nanwatch.native.__init__"]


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
