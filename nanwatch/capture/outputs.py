"""Queues a scan of each layer's output. This runs once for every layer call, so it does nothing else."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from .. import native
from ..core.trees import leaves
from ..framework.layers import Layer
from ..framework.observers import MAX_LAYER_DEPTH, layer_calls_unobserved
from ..framework.tensors import Tensor
from ..report.notices import report_internal_error
from ..scan.choose import scanner_for
from ..scan.scanner import Scanner
from ..storage.journal import LAYER
from .inventory import Inventory, LayerInfo
from .registry import Registry


def _nothing() -> None:
    return None


class OutputScans:
    """The layer outputs of one thread since its step was last sealed: slot i of `scanner` is that of `layers[i]`."""

    # fmt: off
    __slots__ = (
        "_call_stranger", "_depth", "_inventory", "_is_last_scanned", "_join", "_known", "_last_output",
        "_on_drop", "_registry", "layers", "scanner",
    )
    # fmt: on

    def __init__(
        self,
        registry: Registry,
        join: Callable[[Inventory, Layer], None],
        call_stranger: Callable[..., Any],
        on_drop: Callable[[], None],
    ) -> None:
        self.scanner: Scanner | None = None
        self.layers: list[LayerInfo] = []
        self._registry, self._known, self._join = registry, registry.layers, join
        self._call_stranger = call_stranger
        self._on_drop = on_drop
        self._inventory: Inventory | None = None
        self._depth = 0
        self._last_output: Callable[[], Tensor | None] = _nothing
        self._is_last_scanned = False

    def begin_call(self) -> None:
        self._inventory, self._depth, self._last_output = None, 0, _nothing

    def on_layer(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        info = self._known.get(id(layer))
        if info is None or info.ref() is not layer:
            info = self._find_new(layer)
            if info is None:
                return self._call_stranger(call, layer, args, kwargs)
        if info.inventory is not self._inventory:
            self._inventory = info.inventory
            self._join(info.inventory, layer)
        guarded = self._guarded_scanner(info, args[0]) if args else None
        now, depth = info.inventory.now, self._depth
        outer, now[LAYER], self._depth = now[LAYER], info.column, depth + 1
        if depth == MAX_LAYER_DEPTH:
            with layer_calls_unobserved():
                result = call(layer, *args, **kwargs)
        else:
            result = call(layer, *args, **kwargs)
        now[LAYER], self._depth = outer, depth
        if guarded is not None:
            guarded.vouch()
        if depth and info.inventory.scans_layers and result is not self._last_output():
            try:
                self._scan(info, result)
            except BaseException as error:
                self._fail(error)
        return result

    def _guarded_scanner(self, info: LayerInfo, given: Any) -> Scanner | None:
        """The scanner, if it has put off the scan of `given` and the output of this call can stand in for it.

        Only a layer's first call says which scans to put off. Any later one may take another way, so each is checked.
        """
        if info.may_guard:
            info.may_guard = False
            if self._is_last_scanned and self._last_output() is given:
                info.guard(self.layers[-1])
        scanner = self.scanner
        if scanner is not None and scanner.waiting is given and info.shows_bad_input():
            return scanner
        return None

    def _find_new(self, layer: Layer) -> LayerInfo | None:
        try:
            return self._registry.find_new(layer, self._inventory)
        except Exception as error:
            report_internal_error("recorder", error)
            return None

    def _scan(self, info: LayerInfo, result: Any) -> None:
        if type(result) is Tensor:
            self._last_output, self._is_last_scanned = weakref.ref(result), info.is_scanned
            if info.is_scanned:
                self._add(info, result)
        elif info.is_scanned:
            outputs = leaves(result, Tensor)
            if len(outputs) != 1 or outputs[0] is not self._last_output():
                self._is_last_scanned = False
                for tensor in outputs:  # all or none, or a replay would find bad a layer that had been called clean
                    self._add(info, tensor)

    def _add(self, info: LayerInfo, tensor: Tensor) -> None:
        if self.scanner is None:
            self.scanner = scanner_for(tensor)
        if info.is_guarded:
            self.scanner.add_behind(tensor)
        else:
            self.scanner.add(tensor)
        self.layers.append(info)

    def scan_result(self, info: LayerInfo, outputs: list[Tensor]) -> int | None:
        """The outermost call's own outputs are scanned at every level. Returns the first one's slot."""
        if len(outputs) == 1 and self._is_last_scanned and outputs[0] is self._last_output():
            return len(self.layers) - 1
        try:
            for tensor in outputs:
                self._add(info, tensor)
        except BaseException as error:
            self._fail(error)
            return None
        return len(self.layers) - len(outputs)

    def flush(self) -> None:
        """Scan the outputs that were put off, and let go of them: their memory is about to change."""
        self._last_output = _nothing
        try:
            if self.scanner is not None:
                self.scanner.flush()
        except BaseException as error:
            self._fail(error)

    def take(self) -> tuple[Scanner | None, list[LayerInfo]]:
        taken = self.scanner, self.layers
        self.scanner, self.layers, self._is_last_scanned = None, [], False
        return taken

    def _fail(self, error: BaseException) -> None:
        """Drop the scans so far, since a slot may now lack its layer."""
        self.take()
        self._on_drop()
        report_internal_error("scan", error)


# For native/layers.c
native.share(LayerInfo=LayerInfo, Inventory=Inventory, OutputScans=OutputScans)
native.share(on_layer=OutputScans.on_layer, fail_scans=OutputScans._fail)
