"""Lists the ops that are known to take the arguments of the header. Any other op is rehearsed before it is called.

`tests/exported/test_interpreter.py` runs each of them, and compares the result with the Executor's.
"""

TESTED_VERSION = "3.3."

_NAMES = """
    abs acos add add_n all any arange argmax argmin argsort asin assign atan atan2 batch_norm bilinear_interp
    bitwise_and bitwise_not bitwise_or bmm cast ceil celu clip concat conv2d conv2d_transpose cos cosh cumsum
    depthwise_conv2d divide dropout einsum elementwise_pow elu embedding equal erf exp expand expand_as expm1 flatten
    flip floor floor_divide full full_int_array full_like full_with_tensor gather gather_nd gelu greater_equal
    greater_than grid_sample group_norm hardsigmoid hardswish hardtanh index_select instance_norm isfinite isinf isnan
    layer_norm leaky_relu less_equal less_than log log10 log1p log2 log_softmax logical_and logical_not logical_or
    logsigmoid logsumexp masked_fill masked_select matmul max maximum mean meshgrid min minimum mish multiply
    nearest_interp nonzero not_equal numel one_hot p_norm pad3d pixel_shuffle pool2d prelu prod reciprocal relu relu6
    remainder reshape rnn roll round rsqrt scale scatter selu set_value set_value_with_tensor shape64 sigmoid sign silu
    sin sinh slice softmax softplus softsign split split_with_num sqrt square squeeze stack strided_slice subtract sum
    swish take_along_axis tan tanh tile topk transpose tril triu unbind unsqueeze unstack where
"""
TESTED_OPS = frozenset(_NAMES.split())
