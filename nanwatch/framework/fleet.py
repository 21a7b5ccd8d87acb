"""Reaches fleet's parallel modes: this rank's place in the mesh, the optimizer wrappers, and sharded weights."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from . import fused_shards
from .layers import Layer
from .tensors import Tensor, has_memory

# For each axis of the mesh, the methods of fleet's groups that give its size and this rank's place on it. An
# older Paddle lacks the last axes.
_AXES = {
    "stage": ("get_pipe_parallel_world_size", "get_stage_id"),
    "tensor": ("get_model_parallel_world_size", "get_model_parallel_rank"),
    "data": ("get_data_parallel_world_size", "get_data_parallel_rank"),
    "sharding": ("get_sharding_parallel_world_size", "get_sharding_parallel_rank"),
    "sequence": ("get_sep_parallel_world_size", "get_sep_parallel_rank"),
    "context": ("get_context_parallel_world_size", "get_context_parallel_rank"),
    "expert": ("get_expert_parallel_world_size", "get_expert_parallel_rank"),
}
_OPTIMIZERS = "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer"
# The classes, by module, that reduce the gradients, call the real optimizer, and send the weights to the other ranks.
_WRAPPERS = {
    f"{_OPTIMIZERS}.hybrid_parallel_optimizer": ("HybridParallelOptimizer",),
    f"{_OPTIMIZERS}.dygraph_sharding_optimizer": ("DygraphShardingOptimizer", "DygraphShardingOptimizerV2"),
    "paddle.distributed.fleet.utils.mix_precision_utils": ("MixPrecisionOptimizer",),
    "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2": ("GroupShardedOptimizerStage2",),
}


def _axis_sizes() -> dict[str, int]:
    """Return the size of each axis of the mesh, by fleet's name for it. Before `fleet.init` there are none."""
    groups = getattr(fleet.fleet, "_hcg", None)
    if groups is None:
        return {}
    topology = groups.topology()
    if topology is None:
        return {}
    return {name: topology.get_dim(name) for name in topology.get_hybrid_group_names()}


def splits_models() -> bool:
    """Return whether the job uses more of fleet than data parallelism."""
    return any(size > 1 for name, size in _axis_sizes().items() if name != "data")


def place_in_mesh() -> dict[str, int]:
    """Return this rank's place along each axis that has more than one rank.

    The groups are asked and not their topology, which under expert parallelism splits the sharding axis in two and
    leaves out the expert and context axes.
    """
    if not splits_models():
        return {}
    groups = fleet.fleet._hcg
    place = {}
    for axis, (get_size, get_rank) in _AXES.items():
        if hasattr(groups, get_size) and getattr(groups, get_size)() > 1:
            place[axis] = getattr(groups, get_rank)()
    return place


def card() -> str | None:
    """Return the device's name with its number on the host, such as "gpu:5", or None on the CPU.

    The launcher may hide the other GPUs from a process, and Paddle then counts only the visible ones.
    """
    kind, _, index = paddle.get_device().partition(":")
    if not index:
        return None
    if kind == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if visible[0] and int(index) < len(visible):
            index = visible[int(index)].strip()
    return f"{kind}:{index}"


def tensor_parallel_ranks() -> list[int]:
    """List the ranks that split each layer with this one, itself included. Without tensor parallelism, list none."""
    if _axis_sizes().get("model", 1) <= 1:
        return []
    return list(fleet.fleet._hcg.get_model_parallel_group().ranks)


def mesh_ranks(tensors: Iterable[Tensor]) -> set[int]:
    """Return the ranks over which any of these tensors is distributed. An op on one may talk to them, from C++."""
    ranks = set()
    for tensor in tensors:
        if tensor.is_dist():
            ranks.update(tensor.process_mesh.process_ids)
    return ranks


def optimizer_wrappers() -> list[type]:
    """List those of fleet's optimizer wrappers that this Paddle has and has imported."""
    classes = []
    for module_name, class_names in _WRAPPERS.items():
        module = sys.modules.get(module_name)
        for name in class_names:
            cls = getattr(module, name, None)
            if cls is not None:
                classes.append(cls)
    return classes


def name_of_whole(part: Tensor) -> str:
    """Return the name of the parameter that a tensor is, or is a slice of. Sharding gives the optimizer such slices."""
    return part.name.rpartition("slice@")[2]


def local_part(weight: Tensor) -> Tensor:
    """Return what this rank holds of a weight: under sharding stage 3 and `fully_shard`, a slice between uses."""
    if has_memory(weight):
        return weight
    part = getattr(weight, "fw_storage", None)
    if part is None:
        part = fused_shards.weight_part(weight)
    if part is None:
        return weight
    return part


def _stage3_wrapper_of(hook: Any) -> Any:
    """Return the wrapper for which a layer's hook gathers or releases weights, or None for any other hook.

    `GroupShardedStage3` and `FullyShard` each define such hooks. All of them hold their wrapper and its `TaskFlow`,
    which lists the weights that are gathered now. A user's hook may hold the wrapper too, but not that list.
    """
    captured = _closure_of(hook)
    for wrapper in captured:
        if not isinstance(wrapper, Layer):
            continue
        task_flow = vars(wrapper).get("_task_flow")
        if task_flow is not None and any(value is task_flow for value in captured):
            return wrapper
    return None


def _closure_of(function: Any) -> list[Any]:
    """Return the values that a function holds from the scope in which it was defined."""
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # the variable has no value
            values.append(cell.cell_contents)
    return values


def stage3_group(layers: Iterable[Layer]) -> Any:
    """Return the group over which sharding stage 3 or `fully_shard` has spread these layers' weights, or None."""
    for layer in layers:
        for hook in layer._forward_pre_hooks.values():
            wrapper = _stage3_wrapper_of(hook)
            if wrapper is not None:
                return wrapper._group
    return None


class _ShardedWeight(NamedTuple):
    """A weight of sharding stage 3."""

    weight: Tensor
    part: Tensor  # this rank's slice
    whole: Tensor  # room for the slices of all ranks


class WholeWeights:
    """Gathers the weights of sharding stage 3 for a replay.

    Paddle's own hooks that do so keep a record of the real step, and must not see a replay.
    """

    def __init__(self, layers: Sequence[Layer], group: Any) -> None:
        """Only allocate, so that a rank which lacks the memory fails before any other waits for it."""
        self._layers = layers
        self._group = group
        self._sharded = []
        for weight in _distinct_weights(layers):
            part = local_part(weight)
            if part is not weight:
                whole = paddle.empty([part.shape[0] * group.nranks], weight.dtype)
                self._sharded.append(_ShardedWeight(weight, part, whole))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the layers their whole weights for a block, and take off Paddle's hooks. Every rank must enter it."""
        for _, part, whole in self._sharded:
            dist.stream.all_gather(whole, part.to(whole.place).astype(whole.dtype), self._group)
        hook_dicts = []
        for layer in self._layers:
            hook_dicts += [layer._forward_pre_hooks, layer._forward_post_hooks]
        earlier_dicts = [dict(hooks) for hooks in hook_dicts]
        try:
            for hooks in hook_dicts:
                _remove_stage3_hooks(hooks)
            for weight, _, whole in self._sharded:
                whole._slice(0, weight._numel())._share_buffer_to(weight)  # the slice drops the padding
            yield
        finally:
            for sharded in self._sharded:
                sharded.weight._clear_data()
            for hooks, earlier in zip(hook_dicts, earlier_dicts):
                hooks.clear()
                hooks.update(earlier)


def _distinct_weights(layers: Iterable[Layer]) -> list[Tensor]:
    """List the parameters that these layers have themselves. One that several share is listed once."""
    weights = {}
    for layer in layers:
        for weight in layer.parameters(include_sublayers=False):
            weights[id(weight)] = weight
    return list(weights.values())


def _remove_stage3_hooks(hooks: dict[int, Any]) -> None:
    for key, hook in list(hooks.items()):
        if _stage3_wrapper_of(hook) is not None:
            del hooks[key]
