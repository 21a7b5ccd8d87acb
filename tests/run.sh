#!/usr/bin/env bash
# Builds an environment under .envs/ for each supported stack, installs nanwatch in it, and runs its tests.
# The whole suite runs twice: on Paddle 3 with the compiled core, and on Paddle 2 with the Python core.
# Usage: bash tests/run.sh [quick paddle3 paddle3-python paddle2 paddlets paddleclas paddlenlp paddledet]
set -euo pipefail
cd "$(dirname "$0")/.."
envs=$PWD/.envs

[ -x "$envs/tools/bin/uv" ] || { python3 -m venv "$envs/tools" && "$envs/tools/bin/pip" install -q uv; }
uv=$envs/tools/bin/uv
rm -rf build "$envs/dist"
"$uv" build -q --sdist --out-dir "$envs/dist"
source=$(echo "$envs"/dist/*.tar.gz)

# An installed Python of that version; else one from conda-forge; else the bare version, which uv downloads.
python_for() {
    local found
    found=$(ls -d "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$1".*/bin/python 2>/dev/null | tail -n 1) || true
    [ -n "$found" ] || found=$("$uv" python find --system --no-python-downloads "$1" 2>/dev/null) || true
    if [ -z "$found" ] && command -v micromamba >/dev/null; then
        found=$envs/python$1/bin/python
        [ -x "$found" ] || micromamba create -q -y -p "$envs/python$1" -c conda-forge "python=$1" >&2
    fi
    echo "${found:-$1}"
}

# A broad sample of the tests, without those that start many processes or train for long.
quick="tests/guard --ignore tests/guard/test_state_machine.py tests/diagnosis/test_blame.py tests/options tests/reports"
quick+=" tests/project/test_structure.py tests/project/test_docs.py"

run_stack() {
    local name=$1 version packages tests bare=
    export NANWATCH_CORE=native
    case $name in
    paddle3) version=3.11 packages="paddlepaddle==3.3.1 slipcover==1.1.0 ipython ipykernel nvidia-cuda-nvrtc-cu11==11.8.89" tests="tests" ;;
    quick) version=3.11 packages="paddlepaddle==3.3.1" tests=$quick ;;
    paddle3-python)
        version=3.11 NANWATCH_CORE=python packages="paddlepaddle==3.3.1 nvidia-cuda-nvrtc-cu11==11.8.89"
        tests="$quick tests/scan tests/diagnosis/test_cases.py" ;;
    paddle2) version=3.11 NANWATCH_CORE=python packages="paddlepaddle==2.6.2 numpy<2" tests="tests" ;;
    paddlets)
        version=3.8 packages="paddlepaddle==2.6.2 paddlets==1.1.0"
        tests="tests/toolkits/test_paddlets.py tests/diagnosis/test_cases.py tests/scan/test_scan.py tests/files/test_formats.py"
        tests+=" tests/project/test_examples.py::test_example[with_paddlets.py] -k not(-step])and(not(-op]))" ;;
    paddleclas)
        version=3.10 packages="paddlepaddle==3.3.1 paddleclas==2.6.0 paddleformers==1.2.0 pip pyarrow<22 numpy<2"
        tests="tests/toolkits tests/project/test_examples.py tests/diagnosis/test_real_models.py -k (paddleclas)or(trainer)or(Llama)" ;;
    paddlenlp)
        version=3.10 NANWATCH_CORE=python tests="tests/toolkits/test_trainer.py"
        packages="paddlepaddle==2.6.2 paddlenlp==2.8.1 pip numpy<2 huggingface_hub<0.26 aistudio-sdk<0.3 datasets<3" ;;
    paddledet)
        version=3.10 bare="paddledet==2.6.0 paddleseg==2.8.0 paddlesci==1.4.0" # their own pins clash
        packages="paddlepaddle==2.6.2 numpy<2 setuptools<70 pip opencv-python-headless<4.11 pyyaml visualdl tqdm filelock"
        packages+=" scipy prettytable scikit-learn<1.5 shapely terminaltables pycocotools typeguard requests six packaging"
        packages+=" colorlog einops h5py hydra-core imageio matplotlib meshio==5.3.4 pydantic pyevtk scikit-optimize"
        packages+=" seaborn sympy wget"
        tests="tests/toolkits tests/guard/test_long_runs.py -k (paddledet)or(paddleseg)or(paddlescience)or(writer)" ;;
    *) echo "unknown stack $name" && return 2 ;;
    esac
    set -f
    [ -x "$envs/$name/bin/python" ] || "$uv" venv -q --python "$(python_for $version)" "$envs/$name" || return
    "$uv" pip install -q -p "$envs/$name" --reinstall-package nanwatch "nanwatch[test] @ $source" setuptools $packages || return
    [ -z "$bare" ] || "$uv" pip install -q -p "$envs/$name" --no-deps $bare || return
    [ $NANWATCH_CORE = python ] || "$envs/$name/bin/python" setup.py -q build_ext --inplace --force || return
    local runner=("$envs/$name/bin/pytest")
    # coverage.py takes half as long again. slipcover reads sources by the locale, which NVRTC resets to ASCII.
    [ "$name" != paddle3 ] || runner=("$envs/$name/bin/python" -X utf8 -W "ignore:Unable to activate pytest branch coverage"
        -m slipcover --branch --source nanwatch --skip-covered --missing-width 30 -m pytest)
    # Dozens of tests start Python; Paddle imports in a third of the time once it is compiled.
    PYTHONDONTWRITEBYTECODE= "${runner[@]}" -p no:cacheprovider --disable-warnings -q --tb=short $tests
}

run_queue() {
    local status=0
    for name in "$@"; do
        (run_stack "$name") >"$envs/$name.log" 2>&1 || status=1
        printf '\n== %s\n%s\n' "$name" "$(cat "$envs/$name.log")"
    done
    return $status
}

if [ $# -gt 0 ]; then
    run_queue "$@"
else
    status=0
    run_queue paddle2 paddle3-python paddlets paddledet paddleclas &
    run_queue paddle3 paddlenlp || status=1
    wait $! || status=1
    exit $status
fi
