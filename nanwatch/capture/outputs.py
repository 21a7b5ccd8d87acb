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


def _no_output() -> None:
    """Stand in for a weak reference to a tensor that is gone."""


class OutputScans:
    """Scans the layer outputs of one thread, from the time that its step was last sealed.

    The result at index `i` of the scanner belongs to `layers[i]`. `join` is called when a layer of another model than
    the last begins to run. `call_unwatched` calls a layer that is not watched. `on_drop` is called when an error has
    made it drop the scans so far.
    """

    __slots__ = (  # native/layers.c reads and writes most of these
        "_call_unwatched",
        "_depth",
        "_inventory",
        "_is_last_scanned",
        "_join",
        "_known",
        "_last_output",
        "_on_drop",
        "_registry",
        "_scanner",
        "layers",
    )

    def __init__(
        self,
        registry: Registry,
        join: Callable[[Inventory, Layer], None],
        call_unwatched: Callable[..., Any],
        on_drop: Callable[[], None],
    ) -> None:
        self.layers: list[LayerInfo] = []
        self._scanner: Scanner | None = None
        self._registry = registry
        self._known = registry.layers
        self._join = join
        self._call_unwatched = call_unwatched
        self._on_drop = on_drop
        self._inventory: Inventory | None = None  # of the layer that began to run last
        self._depth = 0  # how many watched layers are running
        # A container hands on the output of its last sublayer, which must not be scanned twice.
        self._last_output: Callable[[], Tensor | None] = _no_output
        self._is_last_scanned = False

    def begin_call(self) -> None:
        """Get ready for an outermost call."""
        self._inventory = None
        self._depth = 0
        self._last_output = _no_output

    def on_layer(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        """Call a layer, and queue the scan of its output. The outermost layer's is left to `scan_result`.

        This is one long function, because each further call here would cost time for every layer.
        """
        __tracebackhide__ = True
        info = self._known.get(id(layer))
        if info is None or info.ref() is not layer:
            info = self._find_new(layer)
            if info is None:
                return self._call_unwatched(call, layer, args, kwargs)
        inventory = info.inventory
        if inventory is not self._inventory:
            self._inventory = inventory
            self._join(inventory, layer)
        scanner_to_cover = None
        if args:
            scanner_to_cover = self._scanner_to_cover(info, args[0])

        # The journal names the running layer. After an exception or a crash, it still names the layer that failed.
        now = inventory.now
        outer_layer = now[LAYER]
        outer_depth = self._depth
        now[LAYER] = info.column
        self._depth = outer_depth + 1
        if outer_depth == MAX_LAYER_DEPTH:
            with layer_calls_unobserved():
                result = call(layer, *args, **kwargs)
        else:
            result = call(layer, *args, **kwargs)
        now[LAYER] = outer_layer
        self._depth = outer_depth

        if scanner_to_cover is not None:
            scanner_to_cover.cover_deferred()
        if outer_depth > 0 and inventory.scans_layers and result is not self._last_output():
            try:
                self._scan(info, result)
            except BaseException as error:
                self._fail(error)
        return result

    def _scanner_to_cover(self, info: LayerInfo, first_input: Any) -> Scanner | None:
        """Return the scanner if it has deferred the scan of `first_input`, and this call's output covers that input.

        Only a layer's first call decides which scans to defer. A later call may go another way, so each is checked.
        """
        if info.may_cover:
            info.note_first_call(self._producer_of(first_input))
        scanner = self._scanner
        if scanner is not None and scanner.deferred is first_input and info.shows_bad_input():
            return scanner
        return None

    def _producer_of(self, value: Any) -> LayerInfo | None:
        """Return the layer that was scanned last, if the value is its output."""
        if self._is_last_scanned and self._last_output() is value:
            return self.layers[-1]
        return None

    def _find_new(self, layer: Layer) -> LayerInfo | None:
        try:
            return self._registry.find_new(layer, self._inventory)
        except Exception as error:
            report_internal_error("recorder", error)
            return None

    def _scan(self, info: LayerInfo, result: Any) -> None:
        """Queue the scans of the tensors in a layer's result."""
        if type(result) is Tensor:
            self._last_output = weakref.ref(result)
            self._is_last_scanned = info.is_scanned
            if info.is_scanned:
                self._add(info, result)
            return
        if not info.is_scanned:
            return
        outputs = leaves(result, Tensor)
        if len(outputs) == 1 and outputs[0] is self._last_output():
            return
        self._is_last_scanned = False
        # Scan all or none. Otherwise a replay could find a layer non-finite that the step had found clean.
        for tensor in outputs:
            self._add(info, tensor)

    def _add(self, info: LayerInfo, tensor: Tensor) -> None:
        if self._scanner is None:
            self._scanner = scanner_for(tensor)
        if info.is_covered:
            self._scanner.add_deferred(tensor)
        else:
            self._scanner.add(tensor)
        self.layers.append(info)

    def scan_result(self, info: LayerInfo, outputs: list[Tensor]) -> int | None:
        """Scan the outermost call's own outputs, at every level. Return the first one's index, or None on an error."""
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
        """Scan the outputs that are pending or deferred, and let go of them. Their memory is about to change."""
        self._last_output = _no_output
        try:
            if self._scanner is not None:
                self._scanner.flush()
        except BaseException as error:
            self._fail(error)

    def take(self) -> tuple[Scanner | None, list[LayerInfo]]:
        """Hand over the scanner and the layers of its results, and start again at index 0."""
        scanner = self._scanner
        layers = self.layers
        self._scanner = None
        self.layers = []
        self._is_last_scanned = False
        return scanner, layers

    def _fail(self, error: BaseException) -> None:
        """Drop the scans so far, since a result may now lack its layer."""
        self.take()
        self._on_drop()
        report_internal_error("scan", error)


# For native/layers.c
native.share(
    LayerInfo=LayerInfo,
    Inventory=Inventory,
    OutputScans=OutputScans,
    on_layer=OutputScans.on_layer,
    fail_scans=OutputScans._fail,
)
