"""A Paddle that lacks a name which nanwatch needs costs one warning, and nothing else."""

import ast
import json

import paddle

from nanwatch.framework.needed import NEEDED_NAMES, OLDER_NAMES
from tests.support import ROOT, python, write_script

# One process tries every name, so that each `attach` meets a `framework` that has not been imported yet.
WITHOUT_EACH_NAME = """
    import contextlib, inspect, json, sys, threading, warnings
    from operator import attrgetter
    from unittest import mock
    import paddle, nanwatch
    from tests.support import *

    modules_before = set(sys.modules)
    from nanwatch.framework import needed
    assert needed.check_paddle()
    imported = [name for name in set(sys.modules) - modules_before if name.startswith("paddle")]

    def find(name):
        return attrgetter(name.partition(".")[2])(paddle) if "." in name else paddle

    @contextlib.contextmanager
    def removed(name):
        path, _, attribute = name.rpartition(".")
        owners = []
        with contextlib.suppress(AttributeError):  # only one of two names of a class may exist
            owner = find(path)
            owners = [each for each in getattr(owner, "__mro__", [owner]) if attribute in vars(each)]
        earlier = [(owner, vars(owner)[attribute]) for owner in owners]
        for owner in owners:
            delattr(owner, attribute)
        with mock.patch.dict(sys.modules, {name: None} if name in sys.modules else {}):
            yield
        for owner, value in earlier:
            setattr(owner, attribute, value)

    def routines():
        core = paddle.base.core
        owners = [paddle, paddle._C_ops, core, core.eager, paddle.Tensor, nn.Layer, paddle.optimizer.SGD, threading]
        return [{key: each for key, each in vars(owner).items() if inspect.isroutine(each)} for owner in owners]

    def trained(model):
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        train(model, optimizer, [batch()])
        weights = state(model)
        train(model, optimizer, [batch(poison=np.nan)])
        return weights

    expected = trained(Net())
    outcomes = {}
    for name in needed.NEEDED_NAMES:
        model = Net()
        before = routines()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with removed(name), removed(needed.OLDER_NAMES.get(name, name)):
                watch = nanwatch.attach(model)
            with watch:  # Paddle itself needs many of these names to train, so they are back by now
                is_untouched = routines() == before and trained(model) == expected
        messages = [str(each.message) for each in caught if each.category is nanwatch.NanWatchWarning]
        outcomes[name] = (messages, is_untouched)
    ours = [name for name in sys.modules if name.startswith("nanwatch.framework.")]
    print(json.dumps([outcomes, imported, ours]))
"""


def test_without_any_one_name_attach_warns_once_and_patches_nothing():
    run = python(write_script(WITHOUT_EACH_NAME))
    assert run.returncode == 0, run.stderr
    outcomes, paddles_modules, our_modules = json.loads(run.stdout)
    assert list(outcomes) == list(NEEDED_NAMES)
    for name, (messages, is_untouched) in outcomes.items():
        (message,) = messages
        reason, _, missing = message.rpartition(": ")
        assert "Nothing is watched" in reason
        assert any(f"{name}.".startswith(f"{each}.") for each in missing.split(", ")), message
        assert is_untouched, name
    assert paddles_modules == []
    assert our_modules == ["nanwatch.framework.needed"]


WITHOUT_SEVERAL_NAMES = """
    import sys, paddle, nanwatch
    from tests.support import *
    del paddle.Tensor._remove_grad_hook
    del paddle.base.core.Tracer._use_promote
    plain, model = Net(), Net()
    train(plain, adam(plain), [batch()] * 3)
    with nanwatch.attach(model) as watch:
        train(model, adam(model), [batch()] * 3)
    print(state(model) == state(plain), watch.step, list(Path().glob("nanwatch_runs")))
"""


def test_one_warning_has_all_the_missing_names_and_training_goes_on():
    run = python(write_script(WITHOUT_SEVERAL_NAMES))
    assert run.stdout == "True 0 []\n", run.stderr
    assert "needs: paddle.Tensor._remove_grad_hook, paddle.base.core.Tracer._use_promote\n" in run.stderr


LACKING_PADDLE = """
    import paddle, nanwatch
    from tests.support import *
    del paddle.base.core.Tracer._use_promote
"""


def test_a_callback_warns_and_lets_the_toolkit_train():
    fit = """
    model = paddle.Model(Net())
    model.prepare(adam(model.network), nn.MSELoss())
    callback = nanwatch.integrations.hapi.NanWatchCallback()
    model.fit([(batch(), paddle.zeros([6, 2]))], verbose=0, callbacks=[callback])
    print(callback.watch.step)
    """
    run = python(write_script(LACKING_PADDLE + fit))
    assert (run.stdout, run.stderr.count("Nothing is watched")) == ("0\n", 1), run.stderr


def test_compare_names_what_is_missing():
    run = python(write_script(LACKING_PADDLE + "    nanwatch.compare(Net(), batch())"))
    assert run.stderr.endswith("lacks what nanwatch needs: paddle.base.core.Tracer._use_promote\n")


# What `framework` uses and the list leaves out, with all the members of each.
NOT_NEEDED = (
    # Only some wheels have these, and the code asks before it uses one.
    "paddle._C_ops.linear_v2",
    "paddle.Tensor._apply",
    "paddle.Tensor._apply_",
    "paddle.base.core.AmpAttrs",
    "paddle.base.core.CUDAGraph",
    "paddle.base.core._has_grad",
    # Only Paddle 3 has these. Nothing but the reader of model files uses them, and it asks for the second.
    "paddle.base.core.VarDesc.VarType.DENSE_TENSOR",
    "paddle.base.core.deserialize_pir_program",
    "paddle.base.core.load_combine_func",
    # Only a job with several ranks, or one on such a device, reaches these.
    "paddle.base.core.create_or_get_global_tcp_store",
    "paddle.base.core.default_custom_device_generator",
    "paddle.base.core.default_xpu_generator",
    "paddle.distributed.fleet.fleet._hcg",
)


def names_imported_from_paddle(tree):
    """Map a module's names to the dotted names in Paddle that they stand for."""
    names = {"Tensor": "paddle.Tensor", "Layer": "paddle.nn.Layer", "Optimizer": "paddle.optimizer.Optimizer"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name.startswith("paddle"):
                    names[alias.asname or alias.name] = alias.name
        elif isinstance(node, ast.ImportFrom) and node.level == 0 and node.module.startswith("paddle"):
            for alias in node.names:
                names[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    return names


def dotted_name(node, names):
    """Return the name in Paddle that an expression reaches, or None."""
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if not isinstance(node, ast.Attribute):
        return None
    if node.attr.startswith("__") or hasattr(dict, node.attr):  # that is Python's, not Paddle's
        return dotted_name(node.value, names)
    owner = dotted_name(node.value, names)
    if owner is not None:
        return f"{owner}.{node.attr}"
    if node.attr.startswith("_") and hasattr(paddle.Tensor, node.attr):  # as in `weight._numel()`
        return f"paddle.Tensor.{node.attr}"
    return None


def names_used_in(path):
    """Yield the names in Paddle that a file imports, reads, or passes as `(owner, "name")`, as a patch does."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    names = names_imported_from_paddle(tree)
    yield from names.values()
    for node in ast.walk(tree):
        yield dotted_name(node, names)
        if isinstance(node, ast.Call) and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
            owner = dotted_name(node.args[0], names)
            attribute = node.args[1].value
            if owner is not None and isinstance(attribute, str) and not attribute.startswith("__"):
                yield f"{owner}.{attribute}"


def is_private(name):
    modules = ("paddle.base.", "paddle.framework.", "paddle.hapi.", "paddle.io.dataloader.", "paddle.jit.dy2static.")
    return "._" in name or name.startswith(modules)


def test_the_list_has_every_private_name_that_framework_uses():
    used = set()
    for path in (ROOT / "nanwatch" / "framework").rglob("*.py"):
        used.update(name for name in names_used_in(path) if name is not None and is_private(name))
    assert {"paddle.base.core.eager.run_backward", "paddle.Tensor._grad_ivar", "paddle.Tensor._numel"} <= used

    listed = [*NEEDED_NAMES, *OLDER_NAMES.values()]
    unlisted = []
    for name in sorted(used):
        is_listed = any(f"{each}.".startswith(f"{name}.") for each in listed)
        is_excused = any(f"{name}.".startswith(f"{each}.") for each in NOT_NEEDED)
        if not is_listed and not is_excused:
            unlisted.append(name)
    assert unlisted == []
