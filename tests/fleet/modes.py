"""A small model in each of fleet's parallel modes. `build` gives a fresh copy, with its optimizer and its step."""

import functools
from typing import Any, Callable, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel as parallel
from paddle.distributed.fleet.utils import mix_precision_utils, recompute, sequence_parallel_utils, tensor_fusion_helper
from paddle.distributed.sharding import group_sharded_parallel

tensor_fusion_helper.alignment["hostdev"] = 256
WIDTH, CLASSES, ROWS = 8, 8, 2
SPRUNG = []


class Trap(nn.Layer):
    """Goes wrong in its call number `at`, in the pass that `how` names."""

    def __init__(self):
        super().__init__()
        self.how, self.at, self.calls = None, None, 0

    def forward(self, x):
        how = self.how if self.at in (None, self.calls) else None
        self.calls += 1
        size = x * x + 1
        if how == "once":
            if SPRUNG:
                raise RuntimeError("this call cannot be repeated")
            SPRUNG.append(True)
            return x * np.nan
        if how == "forward":
            return x + paddle.log(-size)  # forward
        return x + 0.1 * paddle.sqrt(size * float(how != "backward"))  # backward


class Block(nn.Layer):
    """The trap comes first in the last block, where its gradient reaches no weight of a pipeline's stage."""

    def __init__(self, kinds, trap_first=False):
        super().__init__()
        self.trap_first, self.recomputes = trap_first, "recompute" in kinds
        self.norm, self.trap = nn.LayerNorm(WIDTH), Trap()
        if "sequence" in kinds:
            self.up = sequence_parallel_utils.ColumnSequenceParallelLinear(WIDTH, 12, None, True, False)
            self.down = sequence_parallel_utils.RowSequenceParallelLinear(12, WIDTH, None, True, True)
        elif "tensor" in kinds:
            self.up = parallel.ColumnParallelLinear(WIDTH, 12, has_bias=True, gather_output=False)
            self.down = parallel.RowParallelLinear(12, WIDTH, has_bias=True, input_is_parallel=True)
        else:
            self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def work(self, x):
        if self.trap_first:
            return self.down(self.up(self.trap(x)).tanh())
        return x + self.down(self.trap(self.up(self.norm(x))))

    def forward(self, x):
        return recompute(self.work, x) if self.recomputes else self.work(x)


class TransformerLayer(Block):
    """Auto-parallel `fully_shard` gives each layer of a class with this name a buffer of its own."""


class Job(NamedTuple):
    model: Any  # as the script has it, inside any wrapper
    inner: nn.Layer
    optimizer: Any
    step: Callable


def init(mode):
    """`mode` is as in "tensor+pipeline". Each of fleet's axes that it names has two ranks; the deep ones have four."""
    kinds = mode.split("+")
    axes = {"dp": {"data"}, "mp": {"tensor", "sequence"}, "pp": {"pipeline"}, "sharding": {"v1", "v2", "fully_shard"}}
    degrees = {f"{axis}_degree": 1 + bool(names & set(kinds)) for axis, names in axes.items()}
    degrees["pp_degree"] += 3 * (kinds[0] in ("deep", "interleaved"))
    if "fully_shard" in kinds:
        adapt_fully_shard()
    if "fused" in kinds:
        dist.auto_parallel.auto_dp_utils._enable_auto_dp()  # each rank reads its own batch; the plug-in cannot reshard
    if max(degrees.values()) == 1:
        return dist.init_parallel_env()
    if "expert" in kinds:
        degrees.update(sharding_degree=4, ep_degree=2, moe_sharding_degree=2)
        degrees["order"] = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = degrees
    strategy.hybrid_configs["sharding_configs"].split_param = "v2" in kinds
    if "interleaved" in kinds:
        strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False  # or the plug-in hangs, watched or not
    strategy.pipeline_configs = {"accumulate_steps": micro_batches(kinds), "micro_batch_size": ROWS}
    return fleet.init(is_collective=True, strategy=strategy)


def adapt_fully_shard():
    """Set what `fully_shard` has no argument for: the device, and the size above which it slices a weight."""
    from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_fully_shard as module

    module.alignment["hostdev"] = 256
    for cls in (module.FullyShard, module.FullyShardOptimizer):
        cls.__init__ = functools.partialmethod(cls.__init__, device="hostdev", segment_size=16)


def fully_shard(model, mesh=None):
    from paddle.distributed import fsdp  # new in Paddle 3.3

    if mesh is not None:
        dist.auto_parallel.set_mesh(mesh)
    return fsdp.fully_shard(model, mesh=mesh)


def fused_buffers():
    """Return the buffers in which auto-parallel `fully_shard` keeps this rank's part of the latest model."""
    from paddle.distributed.auto_parallel.fully_shard_fusion import get_fsdp_context

    return [group.params_buffer.data_buffer for group in get_fsdp_context().buffer_manager.buffer_groups]


def micro_batches(kinds):
    """Fewer would give an interleaved pipeline another schedule."""
    if "fused" in kinds:
        return 1  # Paddle overwrites the gradients of one micro-batch with those of the next
    return 8 if "interleaved" in kinds else 3


def batch(kinds, number, part, poisoned):
    random = np.random.RandomState(number * 8 + part)
    inputs = random.randn(micro_batches(kinds) * ROWS, 2, WIDTH).astype("float32")
    inputs[ROWS % len(inputs), 0, 0] = np.nan if poisoned else 0
    return paddle.to_tensor(inputs), paddle.to_tensor(random.randint(0, CLASSES, (len(inputs), 2, 1)).astype("int64"))


def squared_error(output, labels):
    return (output - labels.astype("float32")).square().mean()


def layers_for(kinds):
    with paddle.utils.unique_name.guard():
        first = [nn.Linear(WIDTH, WIDTH), Block(kinds), Block(kinds, trap_first=True)]
        if "fused" in kinds:  # a first Linear would share a buffer with the last, and Paddle would hang
            first = [TransformerLayer(kinds) for _ in range(4)]
        more = {"deep": 1, "interleaved": 5}.get(kinds[0], 0)
        layers = first + ([Block(kinds) for _ in range(more)] or [nn.Linear(WIDTH, CLASSES)])
    for index, weight in enumerate(weight for layer in layers for weight in layer.parameters()):
        weight.set_value(np.random.RandomState(index).normal(0, 0.3, weight.shape).astype("float32"))
    return layers


def build(mode, scaled=False):
    kinds = mode.split("+")
    layers, groups = layers_for(kinds), getattr(fleet.fleet, "_hcg", None)
    is_pipeline = bool({"pipeline", "interleaved", "deep"} & set(kinds))
    if is_pipeline:
        parts = 2 if "interleaved" in kinds else None
        descriptions = [parallel.LayerDesc(type("Given", (nn.Layer,), {"__new__": lambda _, x=x: x})) for x in layers]
        inner = parallel.PipelineLayer(
            descriptions, None, groups.topology(), squared_error, "layer:Given", num_virtual_pipeline_stages=parts
        )
    else:
        inner = nn.Sequential(*layers)
    mesh = distribute(inner, kinds) if "auto" in kinds else None
    if "fused" in kinds:
        fully_shard(inner, dist.ProcessMesh([0, 1], dim_names=["dp"]))
    optimizer = paddle.optimizer.AdamW(0.05, parameters=inner.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))
    if "main_grad" in kinds:
        mix_precision_utils.MixPrecisionLayer(inner, "bfloat16")
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
    if mesh:
        model, optimizer = inner, dist.shard_optimizer(optimizer)
    elif "fused" in kinds:
        model = inner
    elif "fully_shard" in kinds:
        model = fully_shard(inner)
    elif groups:
        model, optimizer = fleet.distributed_model(inner), fleet.distributed_optimizer(optimizer)
    else:
        model, optimizer, _ = group_sharded_parallel(inner, optimizer, kinds[0], segment_size=16)
    scaler = paddle.amp.GradScaler(True, 1024.0, use_dynamic_loss_scaling=False) if scaled else None
    scaler = scaler and fleet.distributed_scaler(scaler)
    part = groups.get_data_parallel_rank() * 2 + groups.get_sharding_parallel_rank() if groups else dist.get_rank()

    def step(number, poisoned):
        inputs, labels = batch(kinds, number, 0 if mesh else part, poisoned)
        if is_pipeline:
            return model.train_batch([inputs, labels], optimizer, scaler=scaler)
        for pair in zip(inputs.split(micro_batches(kinds)), labels.split(micro_batches(kinds))):
            if mesh:
                place = dist.Shard(0) if "rows" in kinds else dist.Replicate()
                pair = [dist.shard_tensor(each, mesh, [place]) for each in pair]
            loss = squared_error(model(pair[0]), pair[1])
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        return optimizer.clear_grad()

    return Job(model, inner, optimizer, step)


def distribute(model, kinds):
    mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    for block in () if "rows" in kinds else (model[1], model[2]):
        block.up.weight = dist.shard_tensor(block.up.weight, mesh, [dist.Shard(1)])
        block.up.bias = dist.shard_tensor(block.up.bias, mesh, [dist.Shard(0)])
        block.down.weight = dist.shard_tensor(block.down.weight, mesh, [dist.Shard(0)])
    dist.shard_layer(model, mesh, lambda *_: None)
    return mesh
