"""Finds the strings and ids in a batch that name its samples. A class, a length or a feature is no name."""

from __future__ import annotations

import numbers
import re
import weakref
from typing import Any, Iterable, Iterator

import numpy as np

from ..capture.tape import ExternalArray, ExternalTensor, TapedTensor, tensor_of
from ..framework import tensors
from ..framework.tensors import Tensor

_MAX_LABELS = 8
_MAX_LABEL_LENGTH = 300
_MAX_CONTAINER_DEPTH = 4
_MAX_CONTAINER_LENGTH = 64

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w{1,4}", re.DOTALL)
_ID_WORDS = frozenset(["id", "ids", "idx", "index", "indices", "uid", "uuid", "guid", "qid", "key"])
_CLASS_WORDS = frozenset(["label", "labels", "class", "classes", "cls", "category", "cat", "target", "type", "task"])
_FEATURE_WORDS = frozenset(["input", "token", "word", "position", "segment", "slot", "sparse", "feature", "feat"])


def naming_columns(containers: Iterable[object], size: int) -> dict[str, list[str | int]]:
    """Return the parts of a batch of `size` samples that name them, by key."""
    columns: dict[str, list[str | int]] = {}
    for container in containers:
        for key, column in _label_columns(container, "", size, _MAX_CONTAINER_DEPTH):
            labels = [as_label(element) for element in column]
            if len(columns) < _MAX_LABELS and _are_names(key, labels):
                columns.setdefault(key, labels)
    return columns


def _are_names(key: str, labels: list[str | int]) -> bool:
    """Accept file names, and else only labels that tell the samples apart. Numbers also need a key such as "id"."""
    if all(isinstance(label, str) and _FILE_NAME.fullmatch(label) for label in labels):
        return True
    words = {word.lower() for word in _WORD.findall(key)}
    if len(set(labels)) < len(labels) or words & _CLASS_WORDS:
        return False
    if all(isinstance(label, str) for label in labels):
        return True
    return bool(words & _ID_WORDS) and not words & _FEATURE_WORDS


def as_label(element: Any) -> str | int:
    """Return a whole number, or a string. Of a long one keep the end, which tells paths apart."""
    if isinstance(element, numbers.Integral):
        return int(element)
    if isinstance(element, bytes):
        text = element.decode(errors="replace")
    else:
        text = str(element)
    return text[-_MAX_LABEL_LENGTH:]


def _label_columns(node: Any, key: str, size: int, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the parts of a batch that hold one string or one whole number for each sample, each with its name."""
    node = _dereferenced(node)
    column = _as_column(node, size)
    if column is not None:
        yield key, column
        return
    if not isinstance(node, (list, tuple, dict)) or depth == 0 or len(node) > _MAX_CONTAINER_LENGTH:
        return
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _label_columns(child, str(name), size, depth - 1)
    else:
        for index, child in enumerate(node):
            yield from _label_columns(child, f"{key}[{index}]", size, depth - 1)


def _dereferenced(node: Any) -> Any:
    """Return the tensor or array that the tape or a loader has a reference to. Return anything else as it is."""
    if isinstance(node, (ExternalTensor, TapedTensor)):
        return tensor_of(node)
    if isinstance(node, weakref.ref):
        return node()
    if isinstance(node, ExternalArray):
        return node.as_it_was()
    return node


def _as_column(node: Any, size: int) -> Any:
    """Return a flat sequence if the node holds one string or one whole number for each sample, and else None."""
    column_shapes = ([size], [size, 1])
    if isinstance(node, Tensor):
        if list(node.shape) in column_shapes and tensors.name_of_dtype(node.dtype).startswith(("int", "uint")):
            return tensors.to_host(node).data.ravel()
    elif isinstance(node, np.ndarray):
        if list(node.shape) in column_shapes and node.dtype.kind in "iuUS":  # integers and strings
            return node.ravel()
    elif isinstance(node, (list, tuple)) and len(node) == size and all(isinstance(each, (str, bytes)) for each in node):
        return node
    return None
