"""fleet's parallel modes: this rank's place in the mesh, the wrappers around an optimizer, and sharded weights."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Iterable, Iterator, Sequence

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from . import fused_shards
from .layers import Layer
from .tensors import Tensor, has_memory

# For each axis of the mesh, the methods of fleet's groups that give its size and this rank's place on it.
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
# These reduce the gradients, call the real optimizer, and send the weights round.
_WRAPPERS = {
    f"{_OPTIMIZERS}.hybrid_parallel_optimizer": ("HybridParallelOptimizer",),
    f"{_OPTIMIZERS}.dygraph_sharding_optimizer": ("DygraphShardingOptimizer", "DygraphShardingOptimizerV2"),
    "paddle.distributed.fleet.utils.mix_precision_utils": ("MixPrecisionOptimizer",),
    "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2": ("GroupShardedOptimizerStage2",),
}


def _sizes() -> dict[str, int]:
    """Of the mesh's axes, by fleet's names for them; empty before `fleet.init`."""
    groups = getattr(fleet.fleet, "_hcg", None)
    topology = groups and groups.topology()
    return {name: topology.get_dim(name) for name in topology.get_hybrid_group_names()} if topology else {}


def splits_models() -> bool:
    """Whether the job uses more of fleet than data parallelism."""
    return any(size > 1 for name, size in _sizes().items() if name != "data")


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
    """The device's number on its host, where the launcher has hidden the others too."""
    kind, _, index = paddle.get_device().partition(":")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if kind == "gpu" else []
    if not index:
        return None
    return f"{kind}:{visible[int(index)].strip()}" if int(index) < len(visible) and visible[0] else f"{kind}:{index}"


def tensor_parallel_ranks() -> list[int]:
    return list(fleet.fleet._hcg.get_model_parallel_group().ranks) if _sizes().get("model", 1) > 1 else []


def mesh_ranks(tensors: Iterable[Tensor]) -> set[int]:
    """Any op on a distributed tensor may talk to these, from C++."""
    return {rank for tensor in tensors if tensor.is_dist() for rank in tensor.process_mesh.process_ids}


def optimizer_wrappers() -> list[type]:
    found = [getattr(sys.modules.get(module), name, None) for module, names in _WRAPPERS.items() for name in names]
    return [cls for cls in found if cls is not None]


def name_of_whole(part: Tensor) -> str:
    """Sharding hands the optimizer slices that are named after their parameter."""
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
    held = _closure_of(hook)
    for wrapper in held:
        if not isinstance(wrapper, Layer):
            continue
        task_flow = vars(wrapper).get("_task_flow")
        if task_flow is not None and any(each is task_flow for each in held):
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


class WholeWeights:
    """Gathers the weights of sharding stage 3. Its own hooks keep books on a real step, and must not see a replay."""

    def __init__(self, layers: Sequence[Layer], group: Any) -> None:
        """Only allocates, so that a rank which lacks the memory fails before any other waits for it."""
        self._layers, self._group = layers, group
        weights = {id(each): each for layer in layers for each in layer.parameters(include_sublayers=False)}
        self._parts = [(each, local_part(each)) for each in weights.values() if local_part(each) is not each]
        self._wholes = [paddle.empty([part.shape[0] * group.nranks], each.dtype) for each, part in self._parts]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        for (_, part), whole in zip(self._parts, self._wholes):
            dist.stream.all_gather(whole, part.to(whole.place).astype(whole.dtype), self._group)
        holders = [hooks for layer in self._layers for hooks in (layer._forward_pre_hooks, layer._forward_post_hooks)]
        earlier = [dict(hooks) for hooks in holders]
        try:
            for hooks in holders:
                for key in [key for key, hook in hooks.items() if _stage3_wrapper_of(hook) is not None]:
                    del hooks[key]
            for (weight, _), whole in zip(self._parts, self._wholes):
                whole._slice(0, weight._numel())._share_buffer_to(weight)
            yield
        finally:
            for weight, _ in self._parts:
                weight._clear_data()
            for hooks, content in zip(holders, earlier):
                hooks.clear()
                hooks.update(content)
