"""Routes layer calls, ops and backward calls to the thread's observer, for as long as anyone needs them."""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator

from .. import execution_state, gpu
from ..collectives import intercept_collectives
from ..ops import intercept_ops
from ..patches import Patches
from .backward import GRAD, intercept_backward, intercept_grad
from .layer_calls import intercept_layer_calls
from .loaded_layers import EXPORTED, intercept_loaded_layers
from .pylayers import PYLAYER, PYLAYER_BACKWARD, intercept_pylayers
from .setters import SET_DATA, intercept_setters
from .to_static import STATIC, intercept_static_functions

# The constants are the `attribute` of each OpSpec that is not one of Paddle's ops, but is shown as one.
__all__ = [
    "EXPORTED",
    "GRAD",
    "PYLAYER",
    "PYLAYER_BACKWARD",
    "SET_DATA",
    "STATIC",
    "acquire",
    "intercepting",
    "release",
]

_patches = Patches()
_users = 0
_lock = threading.RLock()


def acquire() -> None:
    """Patch Paddle, unless it is patched already. Each call needs one call of `release`."""
    global _users
    with _lock:
        _users += 1
        if _users > 1:
            return
        intercept_layer_calls(_patches)
        intercept_backward(_patches)
        intercept_ops(_patches)
        intercept_grad(_patches)
        intercept_setters(_patches)  # after the ops, since it uses the wrapper of `Tensor.copy_`
        intercept_pylayers(_patches)
        intercept_static_functions(_patches)
        intercept_loaded_layers(_patches)
        gpu.announce_stream_changes(_patches)
        execution_state.announce_amp_changes(_patches)
        intercept_collectives(_patches)


def release() -> None:
    """Undo the patches, if nobody else needs them."""
    global _users
    with _lock:
        _users -= 1
        if _users == 0:
            gpu.announce_change()  # from here on, a change of stream would not be seen
            _patches.undo()


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Keep Paddle patched for a block."""
    acquire()
    try:
        yield
    finally:
        release()
