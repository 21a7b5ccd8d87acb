"""Writes the code that applies an audit's fix. The emulation runs the same `KEEP_FLOAT32` that the user is given."""

from __future__ import annotations

from .data import AuditData

# A list or dict is not copied, since the layer may fill a cache for its caller. Its tensors are swapped for the call.
# `copy.deepcopy` binds the method in a partial to the new layer. A closure would go on calling the original layer.
KEEP_FLOAT32 = """\
import contextlib
import functools

def to_float32(x, undo):
    if paddle.is_tensor(x) and x.dtype in (paddle.float16, paddle.bfloat16):
        return x.astype("float32")
    if isinstance(x, tuple):
        wide = [to_float32(item, undo) for item in x]
        if any(new is not old for new, old in zip(wide, x)):
            return getattr(x, "_make", type(x))(wide)
    items = []
    if isinstance(x, dict):
        items = list(x.items())
    elif isinstance(x, list):
        items = list(enumerate(x))
    for key, old in items:
        new = to_float32(old, undo)
        if new is not old:
            x[key] = new
            undo.callback(put_back, x, key, new, old)
    return x

def put_back(container, key, new, old):
    with contextlib.suppress(LookupError):
        if container[key] is new:
            container[key] = old

def call_in_float32(forward, /, *args, **kwargs):
    with contextlib.ExitStack() as undo, paddle.amp.auto_cast(enable=False):
        return forward(*to_float32(args, undo), **to_float32(kwargs, undo))

def keep_float32(layer):
    layer.forward = functools.partial(call_in_float32, layer.forward)
"""


def fix_code(result: AuditData) -> str:
    """Return the code for the layers to keep, or else for the black list, or "" if there is neither."""
    settings = f'level="{result.level}", dtype="{result.dtype}"'
    if result.keep_float32:
        return _code_for_layers(result, settings)
    if result.custom_black_list:
        return f"amp = dict({settings}, custom_black_list={result.custom_black_list!r})\n" + _USE_OF_SETTINGS
    return ""


_USE_OF_SETTINGS = "# Run the model and the loss inside `with paddle.amp.auto_cast(**amp):`\n"


def _code_for_layers(result: AuditData, settings: str) -> str:
    lines = [
        KEEP_FLOAT32,
        "layers = dict(model.named_sublayers())",
        f"kept = [layers[name] for name in {result.keep_float32!r}]",
        "for layer in kept:",
        "    keep_float32(layer)",
    ]
    if result.level == "O2":
        lines.append("# Use this in place of your call of decorate. To train, also pass optimizers=.")
        lines.append(f"paddle.amp.decorate(model, {settings}, excluded_layers=kept)")
    return "\n".join(lines) + "\n"
