"""Checks that this Paddle has all that nanwatch needs.

This module must import with any Paddle, so it imports nothing else from `framework`.
"""

from __future__ import annotations

import importlib

import paddle

from ..messages import say
from ..report.notices import warn

# The private names that nanwatch uses, and the public ones that it patches. Every wheel of Paddle 2.6 to 3.3 has them.
# A name that only some wheels have is not listed: the code that uses it asks for it. Nor are the attributes that an
# object gets when it is created, such as a layer's `_buffers`, since there is no object to ask here.
NEEDED_NAMES = (
    # Ops and backward
    "paddle._C_ops",
    "paddle._C_ops.reshape",
    "paddle._legacy_C_ops",
    "paddle.autograd.py_layer.PyLayer",
    "paddle.autograd.py_layer.PyLayerBackward.backward",
    "paddle.base.core.eager.PyLayer.apply",
    "paddle.base.core.eager.ops.empty",
    "paddle.base.core.eager.run_backward",
    "paddle.base.core.eager.run_partial_grad",
    "paddle.base.core.pir.ops",
    "paddle.jit.dy2static.program_translator.StaticFunction._call_dygraph_function",
    # Tensors
    "paddle.Tensor._clear_data",
    "paddle.Tensor._get_tensor_from_selected_rows",
    "paddle.Tensor._grad_ivar",
    "paddle.Tensor._grad_value",
    "paddle.Tensor._inplace_version",
    "paddle.Tensor._is_initialized",
    "paddle.Tensor._local_value",
    "paddle.Tensor._numel",
    "paddle.Tensor._offset",
    "paddle.Tensor._place_str",
    "paddle.Tensor._register_grad_hook",
    "paddle.Tensor._remove_grad_hook",
    "paddle.Tensor._share_buffer_to",
    "paddle.Tensor._share_underline_tensor_to",
    "paddle.Tensor._slice",
    "paddle.Tensor.clear_gradient",
    "paddle.Tensor.clone",
    "paddle.Tensor.copy_",
    "paddle.Tensor.data",
    "paddle.Tensor.data_ptr",
    "paddle.Tensor.detach",
    "paddle.Tensor.dtype",
    "paddle.Tensor.element_size",
    "paddle.Tensor.grad",
    "paddle.Tensor.grad_",
    "paddle.Tensor.is_contiguous",
    "paddle.Tensor.is_dense",
    "paddle.Tensor.item",
    "paddle.Tensor.numpy",
    "paddle.Tensor.persistable",
    "paddle.Tensor.shape",
    "paddle.Tensor.stop_gradient",
    "paddle.base.core.DataType",
    "paddle.base.core.DenseTensor._share_data_with",
    "paddle.base.core.DenseTensor.set",
    "paddle.base.core.VarDesc.VarType",
    # Devices
    "paddle.base.core.CPUPlace",
    "paddle.base.core.CUDAPinnedPlace",
    "paddle.base.core.CUDAPlace",
    "paddle.base.core.CustomPlace",
    "paddle.base.core.Place",
    "paddle.base.core.XPUPlace",
    "paddle.base.core._get_current_stream",
    "paddle.base.core._set_current_stream",
    "paddle.base.core.device_memory_stat_current_value",
    "paddle.base.core.get_all_custom_device_type",
    "paddle.base.core.is_compiled_with_cuda",
    "paddle.base.core.is_compiled_with_xpu",
    "paddle.base.core.is_cuda_graph_capturing",
    "paddle.base.framework._current_expected_place_",
    "paddle.base.framework._dygraph_place_guard",
    "paddle.device._convert_to_place",
    # Mixed precision and random numbers
    "paddle.amp.AmpScaler._unscale",
    "paddle.amp.AmpScaler.scale",
    "paddle.base.core.AmpLevel.O0",
    "paddle.base.core._get_phi_kernel_name",
    "paddle.base.core.get_all_op_names",
    "paddle.base.core.Generator.get_state",
    "paddle.base.core.Tracer._amp_dtype",
    "paddle.base.core.Tracer._amp_level",
    "paddle.base.core.Tracer._get_amp_op_list",
    "paddle.base.core.Tracer._set_amp_op_list",
    "paddle.base.core.Tracer._use_promote",
    "paddle.base.core.default_cpu_generator",
    "paddle.base.core.default_cuda_generator",
    "paddle.base.framework._dygraph_tracer",
    # Layers and optimizers
    "paddle.base.unique_name.DygraphParameterNameChecker",
    "paddle.base.unique_name.UniqueNameGenerator",
    "paddle.base.unique_name.dygraph_parameter_name_checker",
    "paddle.base.unique_name.generator",
    "paddle.hapi.callbacks.CallbackList",
    "paddle.hapi.model.config_callbacks",
    "paddle.nn.Layer.add_parameter",
    "paddle.nn.Layer.add_sublayer",
    "paddle.nn.Layer.register_buffer",
    "paddle.nn.LayerList.insert",
    "paddle.nn.utils.vector_to_parameters",
    "paddle.optimizer.Optimizer._add_accumulator",
    "paddle.optimizer.Optimizer._create_master_weight",
    "paddle.optimizer.Optimizer._get_auxiliary_var",
    # Loading and saving
    "paddle.framework.io._parse_save_config",
    "paddle.framework.io.save",
    "paddle.jit.save",
    "paddle.load",
    "paddle.save",
    "paddle.static.Executor.run",
    # Exported models
    "paddle._C_ops.assign_value_",
    "paddle._C_ops.full",
    "paddle.base.core.ProgramDesc",
    "paddle.base.core.eager.Tensor",
    "paddle.base.framework._dygraph_guard",
    "paddle.inference.Predictor.clone",
    "paddle.inference.Predictor.run",
    "paddle.inference.create_predictor",
    "paddle.jit.translated_layer._run_dygraph",
    # Data loaders
    "paddle.io.dataloader.dataloader_iter._DataLoaderIterBase._index_sampler",
    "paddle.io.dataloader.dataloader_iter._DataLoaderIterMultiProcess",
    "paddle.io.dataloader.dataloader_iter._DataLoaderIterSingleProcess",
    "paddle.io.dataloader.worker._DatasetKind.MAP",
    # Jobs with several ranks
    "paddle.distributed.communication.group._GroupManager.group_map_by_id",
    "paddle.distributed.fleet.fleet",
    "paddle.distributed.fleet.meta_parallel.get_rng_state_tracker",
)

# A name of that list, and what Paddle 2.6 calls it.
OLDER_NAMES = {
    "paddle.base.core.DenseTensor._share_data_with": "paddle.base.core.LoDTensor._share_data_with",
    "paddle.base.core.DenseTensor.set": "paddle.base.core.LoDTensor.set",
}


def check_paddle() -> bool:
    """Return whether nanwatch can watch this Paddle. If it cannot, warn."""
    missing = _missing_names()
    if missing:
        warn(say("paddle_lacks", version=paddle.__version__, names=missing))
    return not missing


def require_needed_names() -> None:
    """Raise RuntimeError if this Paddle lacks a name. This is for work that cannot just be left out, as a watch can."""
    missing = _missing_names()
    if missing:
        raise RuntimeError(f"Paddle {paddle.__version__} lacks what nanwatch needs: {', '.join(missing)}")


def _missing_names() -> list[str]:
    """List what this Paddle lacks. A missing module or class is named once, in place of all its members."""
    missing = []
    for name in NEEDED_NAMES:
        part = _missing_part(name)
        if part is None or part in missing:
            continue
        if name in OLDER_NAMES and _missing_part(OLDER_NAMES[name]) is None:
            continue
        missing.append(part)
    return missing


def _missing_part(name: str) -> str | None:
    """Return a dotted name up to its first part that does not exist, or None if all of it exists."""
    path, *parts = name.split(".")
    owner = paddle
    for part in parts:
        path = f"{path}.{part}"
        if hasattr(owner, part):
            owner = getattr(owner, part)
            continue
        try:  # it may be a module that nobody has imported yet
            owner = importlib.import_module(path)
        except ImportError:
            return path
    return None
