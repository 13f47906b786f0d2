#!/bin/sh
# Runs the GPU check, or with `--exec` any command, on a machine with no network. `make gpu-bundle` builds the wheels.
# The machine's Python must have CuPy, cuBLAS, cuDNN, NVRTC, llvmlite, SciPy, torch, transformers, onnxscript,
# nvidia-ml-py, pytest, pytest-xdist and typer.
set -eu
cd "$(dirname "$0")/../../.."
site=${TMPDIR:-/tmp}/tenonrt-gpu-site
[ -d "$site" ] || python3 -m pip install --quiet --no-index --no-deps --ignore-requires-python --target "$site" gpu-bundle/*.whl
# The checkout comes first, so that an edit needs no new bundle.
export PYTHONPATH="$PWD/core:$PWD/custom_ops:$PWD/plugins:$PWD/providers:$PWD:$site${PYTHONPATH:+:$PYTHONPATH}"
if [ "${1:-}" = --exec ]; then
    shift
    exec "$@"
fi
exec python3 -m tests.integration.gpu_check "$@"
