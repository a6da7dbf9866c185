#!/usr/bin/env bash
# Run the tests and the timing benchmarks on an NVIDIA GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv-gpu
.venv-gpu/bin/pip install -e ".[bench]" "jax[cuda12]"
export XLA_PYTHON_CLIENT_PREALLOCATE=false
.venv-gpu/bin/python -c 'import jax; print(jax.devices("gpu"))'
# The tests' own dense truths must not be computed in TF32.
JAX_DEFAULT_MATMUL_PRECISION=highest .venv-gpu/bin/pytest
.venv-gpu/bin/pytest benchmarks
