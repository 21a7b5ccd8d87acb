"""What `paddle.save` writes. A pickle is a program, so here its every name resolves to an inert stand-in."""

from __future__ import annotations

import pickle
import re
from typing import Any, Iterator

from .stored import TYPES, BoundedFile, StoredTensor

_NAME_TABLE = "StructuredToParameterName@@"
_NUMPY = re.compile(r"numpy(\._?core\.(multiarray|numeric))?")
# Paddle stores bfloat16 as uint16, and has no use for real uint16.
_TYPES = {code: name for name, (code, _) in TYPES.items() if code != "u1"}
_NEVER_NAN = re.compile(r"[biuSUMm]\d*")


class _StandIn(dict):
    """Stands in for an object of any class: it only keeps what it is given."""

    origin = ""
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> _StandIn:
        self = super().__new__(cls)
        self.args = list(args)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args: list[Any]

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def extend(self, items: Any) -> None:
        self.args += items

    def append(self, item: Any) -> None:
        self.args.append(item)


def _from_buffer(buffer: Any, dtype: Any, shape: Any, order: Any, *_: Any) -> _StandIn:
    array = _StandIn()
    array.origin, array.state = "ndarray", (1, shape, dtype, order == "F", buffer)
    return array


class _Unpickler(pickle._Unpickler):  # the C one sizes its tables by numbers in the file
    dispatch = dict(pickle._Unpickler.dispatch)
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]

    def find_class(self, module: str, name: str) -> Any:
        """Each is made afresh, so that a pickle that sets attributes on one changes nothing lasting."""
        if _NUMPY.fullmatch(module) and name == "_frombuffer":
            return lambda *args: _from_buffer(*args)
        plain = {
            "collections.OrderedDict": lambda *args: dict(*args),
            "_codecs.encode": lambda text, _: text,  # it stays text until its tensor is read, which spares a copy
            "builtins.bytes": lambda: b"",
            "builtins.tuple": lambda items: tuple(items),
            "builtins.set": lambda items=(): list(items),
            "builtins.eval": lambda _, variables=None: (
                variables and variables["data"]
            ),  # how Paddle wraps a DenseTensor
        }
        origin = "ndarray" if _NUMPY.fullmatch(module) and name == "_reconstruct" else name
        return plain.get(f"{module.replace('__builtin__', 'builtins')}.{name}") or type(
            "Inert", (_StandIn,), {"origin": origin}
        )


def load_safely(file: BoundedFile) -> Any:
    return _Unpickler(file, encoding="latin1").load()


def _children(name: str, node: Any) -> list[tuple[str, Any, str | None]]:
    """Each with its path, and with Paddle's own name for it if the file has that."""
    if isinstance(node, tuple) and len(node) == 2 and isinstance(node[0], str) and isinstance(node[1], _StandIn):
        return [(name or node[0], node[1], node[0])]
    table = node.get(_NAME_TABLE) if isinstance(node, dict) else None
    children: list[tuple[str, Any, str | None]] = []
    if isinstance(node, _StandIn):
        children += [(name, node.args, None), (name, node.state, None)]
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        word = str(key)[:200] if isinstance(key, (str, int)) else "?"
        own_name = table.get(key) if isinstance(table, dict) else None
        children.append((f"{name[-400:]}/{word}" if name else word, item, own_name))
    return children


def walk(content: Any) -> Iterator[tuple[str, Any, str | None]]:
    """Every node, inside objects too."""
    pending: list[tuple[str, Any, str | None]] = [("", content, None)]
    seen = set()
    while pending:
        name, node, own_name = pending.pop()
        if isinstance(node, (dict, list, tuple)):
            if id(node) in seen:
                continue
            seen.add(id(node))
            pending += _children(name, node)[::-1]
        yield name, node, own_name


def tensors_in(file: BoundedFile) -> Iterator[StoredTensor]:
    for name, node, own_name in walk(load_safely(file)):
        if isinstance(node, _StandIn) and node.origin == "ndarray":
            if not isinstance(own_name, str):
                own_name = None
            tensor = _as_tensor(name or "tensor", own_name, *node.state[1:])
            yield from [tensor] if tensor else ()


def _as_tensor(
    name: str, paddle_name: str | None, shape: Any, dtype: _StandIn, is_fortran: bool, data: Any
) -> StoredTensor | None:
    code = dtype.args[0] if isinstance(dtype.args[0], str) else dtype.args[0].origin  # ml_dtypes' types are classes
    if isinstance(data, list) or (code not in _TYPES and _NEVER_NAN.fullmatch(code)):
        return None

    def read(offset: int, size: int) -> bytes:
        piece = data[offset : offset + size]
        return piece.encode("latin1") if isinstance(piece, str) else piece

    byte_order = ">" if dtype.state and dtype.state[1] == ">" else "<"
    tensor = StoredTensor(name, _TYPES.get(code, code), list(shape), read, paddle_name, byte_order, bool(is_fortran))
    if tensor.dtype in TYPES and tensor.byte_count != len(data):
        raise ValueError(name)
    return tensor
