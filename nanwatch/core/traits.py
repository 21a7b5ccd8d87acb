"""Lists what nanwatch knows about ops by name.

Blame follows values and re-runs ops, so it needs none of this for an op it has never heard of. These sets settle
what re-running cannot: intent, randomness, and what is safe to run at all.
"""

from __future__ import annotations

import functools
import re


def _names(text: str) -> frozenset[str]:
    """Return the set of the words in a text."""
    return frozenset(text.split())


# Tensor methods written in C++, which bypass `paddle._C_ops`, and the op that each one runs.
TENSOR_METHODS = {
    "__add__": "add",
    "__sub__": "subtract",
    "__mul__": "multiply",
    "__div__": "divide",
    "__truediv__": "divide",
    "__floordiv__": "floor_divide",
    "__pow__": "pow",
    "__mod__": "remainder",
    "__matmul__": "matmul",
    "__radd__": "add",
    "__rsub__": "subtract",
    "__rmul__": "multiply",
    "__rdiv__": "divide",
    "__rtruediv__": "divide",
    "__rfloordiv__": "floor_divide",
    "__rpow__": "pow",
    "__rmod__": "remainder",
    "__rmatmul__": "matmul",
    "__eq__": "equal",
    "__ne__": "not_equal",
    "__lt__": "less_than",
    "__le__": "less_equal",
    "__gt__": "greater_than",
    "__ge__": "greater_equal",
    "_getitem_dygraph": "slice",
    "_setitem_dygraph": "set_value",
    "_getitem_from_offset": "slice",
    "_tensor_use_gpudnn": "assign",
    "_new_shared_tensor": "assign",
    "_copy_to": "memcpy",
    "clone": "assign",
    "contiguous": "assign",
    "to_sparse_csr": "to_sparse_csr",
    "copy_": "assign",
    "detach": "detach",
    "set_value": "set_value",
    "_register_grad_hook": "register_hook",
}

# The ops that reports call by another name. `linear` is not a kernel: it runs matmul, then adds the bias.
RENAMED = {"linear": "matmul", "linear_v2": "matmul", "assign_out": "assign", "_run_custom_op": "custom_op"}

_ATTENTIONS = _names("""
    flash_attn flash_attn_qkvpacked flash_attn_unpadded flash_attn_v3 flash_attn_v3_varlen flash_attn_varlen_qkvpacked
    flashmask_attention flashmask_attention_v2 fused_attention fused_dot_product_attention memory_efficient_attention
""")
# Ops that draw random numbers.
RANDOM = _ATTENTIONS | _names("""
    bernoulli binomial class_center_sample dirichlet dropout dropout_nd exponential fused_dropout_add
    fused_feedforward fused_bias_dropout_residual_layer_norm gaussian gaussian_inplace gumbel_softmax
    multinomial poisson randint random randperm rnn rrelu shuffle_batch standard_gamma
    truncated_gaussian_random uniform uniform_inplace uniform_random uniform_random_batch_size_like
""")
# Of those, the ones that mostly compute. A value that makes a later op fail is not blamed on their random draw.
INCIDENTALLY_RANDOM = _ATTENTIONS | _names("""
    fused_dropout_add fused_feedforward fused_bias_dropout_residual_layer_norm rnn rrelu shuffle_batch
""")
# Ops that write a number which they are given as an argument.
CONSTANT_WRITERS = _names("full full_like fill fill_diagonal set_value pad pad3d")
# Ops that return memory without writing to it.
UNINITIALISED = _names("empty empty_like")

# Ops that turn a -inf mask into weights. When one of them is given a row with nothing unmasked, it is to blame.
SOFTMAXES = _ATTENTIONS | _names("""
    softmax log_softmax gumbel_softmax logsumexp logcumsumexp cross_entropy_with_softmax softmax_with_cross_entropy
    fused_softmax_mask
""")

# Ops that move values without computing on them.
MOVERS = _names("""
    assign detach memcpy cast reshape view_shape flatten squeeze unsqueeze transpose expand expand_as tile concat stack
    split split_with_num unbind unstack slice strided_slice flip roll pad pad3d triu tril where masked_fill set_value
    set_value_with_tensor index_put put_along_axis scatter fill fill_diagonal full full_like full_with_tensor
    assign_value share_data view_write
""")
# Ops after which a mask is still a mask.
MASK_CARRIERS = MOVERS | _names("add add_n subtract scale multiply divide log_softmax")

# Ops that take elements by index.
PICKERS = _names("slice strided_slice gather gather_nd index_select index_sample take_along_axis masked_select")
# The basic operations on numbers.
ARITHMETIC = _names("add subtract multiply divide scale reciprocal matmul sum mean cast")
# Ops that compute each element of the result from the same element of each input, after broadcasting.
ELEMENTWISE = (ARITHMETIC - _names("matmul sum mean")) | _names("""
    assign detach memcpy pow elementwise_pow square sqrt rsqrt exp log log1p log2 log10 abs sign floor ceil round
    sigmoid tanh relu clip acos asin atanh atan2 acosh asinh remainder floor_divide
""")
# Ops in which one term or factor can be blamed for a result that is outside a later op's domain.
SUMS_AND_PRODUCTS = _names("add subtract multiply divide scale sum mean")
# Ops that add up the terms of a loss, or gather them for a sum; and those with the ops that weigh a term.
LOSS_SUMS = _names("add add_n subtract stack concat")
LOSS_ARITHMETIC = LOSS_SUMS | _names("scale multiply divide sum mean cast assign reshape squeeze unsqueeze flatten")
# Ops that compute one number from many.
REDUCTIONS = _names("mean mean_all sum max min amax amin std var nanmean median logsumexp")
# Experiments fill a tensor with 0.5 to make a harmless input. These ops fail on such a tensor.
FAILS_AT_ONE_HALF = _names("acosh slogdet slogdet_v2 inverse solve cholesky cholesky_solve matrix_power lu lstsq")
# Ops that have no result for a divisor of 0, though they may have a limit there. Their NaN is no wrong kernel.
REMAINDERS = _names("remainder floor_divide")
# Losses that leave out some labels, and take the mean of the rest.
IGNORERS = _names("nll_loss")
# Losses whose targets must lie between 0 and 1; those whose soft labels must also sum to 1; and those whose first input
# must be log-probabilities.
LOSSES_OF_PROBABILITIES = _names("sigmoid_cross_entropy_with_logits bce_loss log_loss kldiv_loss")
LOSSES_OF_DISTRIBUTIONS = _names("cross_entropy_with_softmax softmax_with_cross_entropy")
LOSSES_OF_LOG_PROBABILITIES = _names("nll_loss kldiv_loss")
# Losses whose last result is never negative for valid targets, and has no upper bound.
CROSS_ENTROPIES = LOSSES_OF_DISTRIBUTIONS | _names("sigmoid_cross_entropy_with_logits bce_loss")
# Ops whose result comes ever nearer to 0, or to 1 in size, and never reaches it.
SATURATORS = _names("softplus exp sigmoid softmax tanh")
# Ops that scale each element by a random number.
DROPOUTS = _names("dropout rrelu")

# Ops in which each integer indexes only its own row, as a label picks a class. So any rows can be left out safely.
INDEXES_WITHIN_ROWS = _names("one_hot cross_entropy_with_softmax softmax_with_cross_entropy nll_loss index_sample")
_WRITES_BY_INDEX = _names("set_value set_value_with_tensor index_put put_along_axis scatter")
# Ops that use an integer input as an index or a length.
INDEXERS = (
    PICKERS
    | INDEXES_WITHIN_ROWS
    | _WRITES_BY_INDEX
    | _names("embedding index_add scatter_nd_add send_u_recv send_ue_recv send_uv rnn warpctc")
)
# Ops to which an integer is a number like any other.
COMPUTES_WITH_INTEGERS = (
    ELEMENTWISE
    | REDUCTIONS
    | (MOVERS - INDEXERS)
    | _names("""
    equal not_equal less_than less_equal greater_than greater_equal logical_and logical_or logical_not bitwise_and
    bitwise_or bitwise_not maximum minimum cumsum sort argsort topk argmax argmin unique nonzero
    arange any all shape shape64 numel zeros_like ones_like sequence_mask
""")
)

# Ops that sum many products: an infinity fed to one is never a mask.
DENSE = _names("""
    matmul matmul_v2 bmm mv dot addmm einsum bilinear conv2d conv3d depthwise_conv2d conv2d_transpose conv3d_transpose
    depthwise_conv2d_transpose rnn fused_gemm_epilogue
""")
# The ops of the normalization layers.
NORMS = _names("batch_norm sync_batch_norm layer_norm group_norm instance_norm rms_norm")

# Ops that drop no element: a non-finite input always shows in the output, and likewise for the gradient.
PROPAGATORS = (
    DENSE
    | NORMS
    | _names("""
    add subtract scale multiply sum mean reshape flatten squeeze unsqueeze transpose assign detach cast c_identity
""")
)

# Ops that keep only some elements, so that a non-finite input need not be the cause of a non-finite output.
SELECTORS = _names("""
    where masked_fill masked_select slice strided_slice split split_with_num unbind unstack gather gather_nd embedding
    index_select index_sample take_along_axis set_value set_value_with_tensor index_put put_along_axis scatter triu
    tril diagonal topk clip maximum minimum fmax fmin nll_loss
""")

# Ops whose gradient needs none of their inputs' memory. Keeping those inputs is what would make a replay large.
BACKWARD_NEEDS_NO_INPUTS = _names(
    "relu relu6 add subtract scale reshape flatten transpose assign detach dropout concat"
)

# Ops that can turn NaN into a number by accident, unlike `where` or `nan_to_num`.
SWALLOWERS = _names("""
    relu relu6 max min amax amin maximum minimum softmax cross_entropy_with_softmax clip hardtanh hardsigmoid
    thresholded_relu pool2d pool3d max_pool2d_with_index max_pool3d_with_index
""")

# The ops that find NaN, or that choose elements by a mask.
NAN_MASKS = _names("""
    isnan isfinite nan_to_num nanmedian fmax fmin where masked_fill masked_select nonzero index_put
""")

# Matches the start of the name of each op that belongs to communication between ranks.
COLLECTIVE = re.compile(
    r"c_|p_(send|recv)|mp_|dist_|partial_(send|recv|allgather)|global_(gather|scatter)|(sparse_)?sync_|send_v2|recv_v2"
    r"|all_?(reduce|gather|to_?all)|barrier|broadcast_?$|reduce(_scatter)?_?$|distributed_|dgc|comm_|gen_\w+_id"
)
# Ops that match it, but only pick this rank's part. The backward of `c_identity` and `c_split` would be a collective,
# but fleet runs those two ops without their backward.
LOCAL_PARTS = _names("c_embedding c_identity c_split")
# Ops that reach files, programs, other processes or raw memory. A file that names one is refused.
_UNSAFE = re.compile(
    r"_"  # a private name
    # Files, programs and other processes, anywhere in the name.
    r"|.*(file|load|save|print|program|py_func|python|pylayer|custom|fetch|feed$|push|pull|parameter|jpeg|stream)"
    # Raw memory, as the whole name.
    r"|(data|share_\w+|as_strided|view_\w+|tensor_unfold|set|coalesce_tensor|create_\w+|array_\w+|shadow_\w+)_?$"
    # Compilers, debugging aids, and the backward ops that trust their inputs, anywhere in the name.
    r"|.*(engine|cinn|cuda_graph|nccl|pyramid_hash|check_numerics|check_model_nan_inf|assert|_grad_?$)"
)


@functools.lru_cache(maxsize=None)  # each attach asks it of every op
def talks_to_ranks(attribute: str) -> bool:
    """Return whether `paddle._C_ops.<attribute>` is a collective."""
    return bool(COLLECTIVE.match(attribute)) and attribute.rstrip("_") not in LOCAL_PARTS


def is_safe_to_load(attribute: str) -> bool:
    """Return whether a file may ask for `paddle._C_ops.<attribute>`: it only computes on the tensors it is given."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", attribute):
        return False
    return not COLLECTIVE.match(attribute) and not _UNSAFE.match(attribute)


# The names that `auto_cast`'s lists know these ops by.
AMP_NAMES = {
    "matmul": ["matmul", "matmul_v2"],
    "add": ["elementwise_add"],
    "subtract": ["elementwise_sub"],
    "multiply": ["elementwise_mul"],
    "divide": ["elementwise_div"],
    "sum": ["reduce_sum"],
    "mean": ["mean", "reduce_mean"],
}
