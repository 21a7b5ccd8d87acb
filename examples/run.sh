#!/bin/sh
# Installs nanwatch into .venv and runs examples/digits.py: on the GPU if a Paddle can drive it, else on the CPU.
# PADDLE_INDEX names another place to get the GPU wheel from.
set -eu
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
pip=".venv/bin/python -m pip -q"
$pip install ".[examples]" setuptools

# Paddle 3's GPU wheels are on its own index, one for each CUDA version. nvidia-smi says which the driver supports.
install_for_gpu() {
    driver=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\)\.\([0-9]\).*/\1\2/p')
    [ -n "$driver" ] || return 1
    cuda=118
    [ "$driver" -lt 120 ] || cuda=126
    [ "$driver" -lt 129 ] || cuda=129
    $pip uninstall -y paddlepaddle 2>/dev/null
    index=${PADDLE_INDEX:-https://www.paddlepaddle.org.cn/packages/stable/cu$cuda/}
    $pip install --retries 1 ".[gpu]" --extra-index-url "$index" && .venv/bin/nanwatch doctor --device gpu && return
    echo "No Paddle for this GPU could be had from $index, so the example runs on the CPU." >&2
    $pip uninstall -y paddlepaddle-gpu 2>/dev/null
    return 1
}

install_for_gpu || $pip install ".[cpu]"
exec .venv/bin/python examples/digits.py
