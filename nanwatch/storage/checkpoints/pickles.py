"""Reads what `paddle.save` writes.

A pickle is a program, and loading one calls whatever it names. So here every name resolves to a harmless stand-in.
"""

from __future__ import annotations

import pickle
import re
from typing import Any, Iterable, Iterator, NamedTuple

from .stored import TYPES, BoundedFile, StoredTensor

_NAME_TABLE = "StructuredToParameterName@@"  # in a state dict, it maps each key to Paddle's own name for the tensor
_NUMPY_MODULE = re.compile(r"numpy(\._?core\.(multiarray|numeric))?")
_ARRAY = "ndarray"

# Paddle stores bfloat16 as uint16, and has no use for real uint16. It does have real uint8.
_DTYPE_OF_CODE = {stored.numpy_code: dtype for dtype, stored in TYPES.items() if stored.numpy_code != "u1"}
_NEVER_NAN = re.compile(r"[biuSUMm]\d*")  # NumPy's codes for bools, integers, text and times

# A damaged file may have very long keys, or very deep nesting.
_MAX_KEY_LENGTH = 200
_MAX_PARENT_PATH_LENGTH = 400


class Node(NamedTuple):
    """Holds one object inside a pickle."""

    path: str  # the keys and indices that lead to it, joined by "/"
    value: Any
    paddle_name: Any = None  # Paddle's own name for it, if the file has that


class _StandIn(dict):
    """Stands in for an object of any class. It only keeps the arguments, the state and the items that it is given."""

    class_name = ""
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> _StandIn:
        # The arguments are kept here, because pickle creates most objects without calling `__init__`.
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


def _array_from_buffer(buffer: Any, dtype: Any, shape: Any, order: Any, *_: Any) -> _StandIn:
    """Return the stand-in for an array of pickle protocol 5, with the state that earlier protocols give an array."""
    version = 1
    is_fortran = order == "F"
    array = _StandIn()
    array.class_name = _ARRAY
    array.state = (version, shape, dtype, is_fortran, buffer)
    return array


def _unwrap_dense_tensor(variables: Any) -> Any:
    """Return the array of a DenseTensor, which Paddle saves as `eval("data", {"data": array})`."""
    if not variables:
        return variables
    return variables["data"]


class _Unpickler(pickle._Unpickler):
    """Loads a pickle without importing or calling anything that it names.

    It derives from the Python unpickler, because the C one sizes its tables by numbers in the file.
    """

    dispatch = dict(pickle._Unpickler.dispatch)
    # A bytearray is read as bytes: pickle would first allocate the size that the file claims for it.
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]

    def find_class(self, module: str, name: str) -> Any:
        """Return a stand-in for a class or a function.

        Each is a new lambda or class, so that a pickle that sets attributes on one changes nothing that lasts.
        """
        if _NUMPY_MODULE.fullmatch(module):
            if name == "_frombuffer":
                return lambda *args: _array_from_buffer(*args)
            if name == "_reconstruct":
                return _new_stand_in_class(_ARRAY)

        functions = {
            "collections.OrderedDict": lambda *args: dict(*args),
            "_codecs.encode": lambda text, _: text,  # it stays text until its tensor is read, which saves a copy
            "builtins.bytes": lambda: b"",
            "builtins.tuple": lambda items: tuple(items),
            "builtins.set": lambda items=(): list(items),
            "builtins.eval": lambda _, variables=None: _unwrap_dense_tensor(variables),
        }
        python3_module = module.replace("__builtin__", "builtins")
        full_name = f"{python3_module}.{name}"
        if full_name in functions:
            return functions[full_name]
        return _new_stand_in_class(name)


def _new_stand_in_class(class_name: str) -> type:
    return type("StandIn", (_StandIn,), {"class_name": class_name})


def load_safely(file: BoundedFile) -> Any:
    """Load a pickle, with a stand-in for each object that is not of a built-in type."""
    return _Unpickler(file, encoding="latin1").load()


def walk(content: Any) -> Iterator[Node]:
    """Yield everything in a loaded pickle, depth first and inside stand-ins too. Each container is visited once."""
    pending = [Node("", content)]
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node.value, (dict, list, tuple)):
            if id(node.value) in seen:
                continue
            seen.add(id(node.value))
            pending += reversed(_children(node.path, node.value))
        yield node


def _children(path: str, container: Any) -> list[Node]:
    """Return what is directly inside a container or a stand-in."""
    if _is_named_tensor(container):
        paddle_name, array = container
        return [Node(path or paddle_name, array, paddle_name)]

    children = []
    if isinstance(container, _StandIn):
        children.append(Node(path, container.args))
        children.append(Node(path, container.state))
    paddle_names = {}
    items: Iterable[tuple[Any, Any]]
    if isinstance(container, dict):
        items = container.items()
        if isinstance(container.get(_NAME_TABLE), dict):
            paddle_names = container[_NAME_TABLE]
    else:
        items = enumerate(container)
    for key, item in items:
        children.append(Node(_child_path(path, key), item, paddle_names.get(key)))
    return children


def _is_named_tensor(value: Any) -> bool:
    """Tell whether it is a name and an array. Paddle saves a tensor that way outside of a state dict."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    return isinstance(value[0], str) and isinstance(value[1], _StandIn)


def _child_path(parent: str, key: Any) -> str:
    name = "?"
    if isinstance(key, (str, int)):
        name = str(key)[:_MAX_KEY_LENGTH]
    if not parent:
        return name
    return f"{parent[-_MAX_PARENT_PATH_LENGTH:]}/{name}"


def tensors_in(file: BoundedFile) -> Iterator[StoredTensor]:
    """Yield those arrays of a pickle whose type may hold NaN."""
    for node in walk(load_safely(file)):
        if isinstance(node.value, _StandIn) and node.value.class_name == _ARRAY:
            tensor = _as_tensor(node)
            if tensor is not None:
                yield tensor


def _as_tensor(array: Node) -> StoredTensor | None:
    """Convert the stand-in of an array. Return None if its type cannot hold NaN."""
    shape, numpy_dtype, is_fortran, data = array.value.state[1:]
    code = _type_code(numpy_dtype)
    holds_objects = isinstance(data, list)
    if holds_objects or (code not in _DTYPE_OF_CODE and _NEVER_NAN.fullmatch(code)):
        return None

    def read(offset: int, size: int) -> bytes:
        piece = data[offset : offset + size]
        if isinstance(piece, str):
            return piece.encode("latin1")
        return piece

    name = array.path or "tensor"
    paddle_name = None
    if isinstance(array.paddle_name, str):
        paddle_name = array.paddle_name
    byte_order = "<"
    if numpy_dtype.state and numpy_dtype.state[1] == ">":
        byte_order = ">"
    dtype = _DTYPE_OF_CODE.get(code, code)
    tensor = StoredTensor(name, dtype, list(shape), read, paddle_name, byte_order, bool(is_fortran))
    if dtype in TYPES and tensor.byte_count != len(data):
        raise ValueError(name)
    return tensor


def _type_code(numpy_dtype: _StandIn) -> str:
    """Return NumPy's code for a type, such as "f4". A type of ml_dtypes is saved as a class, so return its name."""
    code = numpy_dtype.args[0]
    if isinstance(code, str):
        return code
    return code.class_name
