PYTHON ?= python$(shell cat .python-version)
# The newest Python that the product supports. The test dependencies have no builds for it.
NEWEST_PYTHON ?= python3.15
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --durations=10
PARALLEL := OMP_NUM_THREADS=1 $(PYTEST) --numprocesses auto --maxprocesses 4 --dist worksteal
export ORT_DISABLE_TELEMETRY := 1
# huggingface_hub overflows on a very large inherited value.
export HF_HUB_ETAG_TIMEOUT := 600

# The parts of the full suite, one for each directory of tests/.
PARTS := core providers plugins custom_ops integration benchmarks

.PHONY: demo test test-newest-python require-python lint test-full $(PARTS:%=test-%) test-aarch64 test-aarch64-emulated test-packages bench bench-corpus bench-generation bench-packages gpu-check gpu-bundle fuzz
.NOTPARALLEL:

demo: .venv-demo/installed
	.venv-demo/bin/tenonrt demo

test: lint test-newest-python
	$(PARALLEL) -m "not full"

# Installs the product alone, as a wheel, and runs the demo.
test-newest-python:
	@if $(NEWEST_PYTHON) -c '' 2>/dev/null; then \
		set -ex; \
		$(NEWEST_PYTHON) -m venv .venv-newest; \
		.venv-newest/bin/pip install --quiet .; \
		.venv-newest/bin/tenonrt demo; \
	else \
		echo "$(NEWEST_PYTHON) is not installed, so the demo does not run on it."; \
	fi

require-python:
	@$(PYTHON) -c '' 2>/dev/null || { \
		echo "$(PYTHON) was not found. Install it, or name an interpreter: make PYTHON=/path/to/python" >&2; exit 1; }

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-full: lint $(PARTS:%=test-%) test-aarch64
	@command -v chromedriver >/dev/null || echo "The browser test was skipped. On Debian: apt install chromium chromium-driver"

$(PARTS:%=test-%): test-%: .venv/installed-full
	$(PARALLEL) tests/$*

# Real Arm code under QEMU: on a processor with every extension, and on one with none.
test-aarch64:
	@if command -v qemu-aarch64 >/dev/null && command -v micromamba >/dev/null; then \
		$(MAKE) test-aarch64-emulated; \
	else \
		echo "The AArch64 tests were skipped. They need micromamba and QEMU. On Debian: apt install qemu-user"; \
	fi

AARCH64_ROOT := $(CURDIR)/.venv-aarch64
AARCH64_PYTEST := PYTHONPATH=core:custom_ops:plugins:providers OMP_NUM_THREADS=1 qemu-aarch64 \
	-L $(AARCH64_ROOT)/aarch64-conda-linux-gnu/sysroot -E LD_LIBRARY_PATH=$(AARCH64_ROOT)/lib \
	$(AARCH64_ROOT)/bin/python -m pytest -q --durations=5 tests/providers/cpu/test_aarch64.py
# Byte-compiling, pointer authentication and SVE are all slow in the emulator.
test-aarch64-emulated: .venv-aarch64/installed
	$(PYTHON) -m compileall -q core custom_ops plugins providers tests/support
	QEMU_CPU=max,pauth=off,sve=off,sme=off $(AARCH64_PYTEST)
	QEMU_CPU=cortex-a53 $(AARCH64_PYTEST) -k test_host

# For example: make fuzz OPTIONS="--cases 20000 --seed 7"
fuzz: .venv/installed-test
	OMP_NUM_THREADS=1 TENONRT_STRICT_COMPILE=1 $(BIN)/python -m tests.integration.fuzz $(OPTIONS)

# Real packages on tenonrt_compat. They need older libraries than the other tests do.
test-packages: .venv-packages/installed
	.venv-packages/bin/pytest -q tests/integration/packages

bench-packages: .venv-packages/installed
	.venv-packages/bin/python -m compileall -q core custom_ops plugins providers
	.venv-packages/bin/python -m tests.benchmarks.packages $(CASES) $(OPTIONS)

# For example: make bench CASES="minilm-1x16 resnet50-1" OPTIONS="--threads 4 --json figures.json"
# The peers were byte-compiled when they were installed, and an editable install is not.
bench: .venv/installed-full
	$(BIN)/python -m compileall -q core custom_ops plugins providers
	$(BIN)/python -m tests.benchmarks $(CASES) $(OPTIONS)

# For example: make bench-corpus CASES="named svc" OPTIONS="--json figures.json"
# Each converter has its own environment, because their requirements conflict. A model that fails to build is reported.
CONVERTERS := torch optimum tabular tensorflow paddle
bench-corpus: .venv/installed-test $(CONVERTERS:%=.venv-corpus-%/installed)
	for converter in $(CONVERTERS); do \
		.venv-corpus-$$converter/bin/python -W ignore -m tests.benchmarks.corpus.build $$converter $(CASES) >&2 || true; \
	done
	$(BIN)/python -m compileall -q core custom_ops plugins providers
	$(BIN)/python -m tests.benchmarks.corpus $(CASES) $(OPTIONS)

# For example: make bench-generation CASES="smollm2 random-1b" OPTIONS="--json figures.json"
bench-generation: .venv/installed-full .venv-corpus-torch/installed .venv-corpus-optimum/installed
	$(BIN)/python -m compileall -q core custom_ops plugins providers
	GENAI_PYTHON=.venv-corpus-torch/bin/python OPTIMUM_PYTHON=.venv-corpus-optimum/bin/python \
		$(BIN)/python -m tests.benchmarks.generation $(CASES) $(OPTIONS)

# uv links one copy of PyTorch into both environments that need it.
.venv-corpus-%/installed: tests/benchmarks/corpus/requirements/%.txt | .venv-uv/installed
	$(PYTHON) -m venv --without-pip $(@D)
	.venv-uv/bin/uv pip install --quiet --system-certs --python $(@D) --requirements $<
	touch $@

AARCH64_LIBRARY := $(AARCH64_ROOT)/lib/python$(shell cat .python-version)
.venv-aarch64/installed: pyproject.toml | require-python
	rm -rf $(AARCH64_ROOT)
	CONDA_OVERRIDE_GLIBC=2.34 micromamba create --quiet --yes --no-pyc --prefix $(AARCH64_ROOT) --platform linux-aarch64 \
		--channel conda-forge python=$(shell cat .python-version) sysroot_linux-aarch64=2.34 libstdcxx
	$(PYTHON) -m pip install --quiet --no-warn-conflicts --only-binary :all: --target $(AARCH64_LIBRARY)/site-packages \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 . onnxruntime pytest
	$(PYTHON) -m compileall -q -x site-packages $(AARCH64_LIBRARY)
	touch $@

.venv-uv/installed: | require-python
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
	touch $@

.venv-packages/installed: pyproject.toml | require-python
	$(PYTHON) -m venv .venv-packages
	.venv-packages/bin/pip install --quiet --editable ".[packages]"
	touch $@

# For example: make gpu-check OPTIONS="nodes models". On a machine that is set up: make gpu-check GPU_PYTHON=python
GPU_PYTHON ?= .venv-gpu/bin/python
gpu-check: $(if $(filter .venv-gpu/%,$(GPU_PYTHON)),.venv-gpu/installed)
	$(GPU_PYTHON) -m tests.integration.gpu_check $(OPTIONS)

# The wheels that tests/integration/gpu_check/offline.sh adds to a CUDA image with no network.
BUNDLE_PYTHON_VERSION ?= 3.12
BUNDLE_PACKAGES := onnx onnx-ir 'ml_dtypes!=0.7.0' google-re2 nvmath-python cuda-pathfinder \
	'nvidia-cudnn-frontend~=1.18.0'
gpu-bundle: | require-python
	rm -rf gpu-bundle
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir gpu-bundle .
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(BUNDLE_PYTHON_VERSION) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest gpu-bundle $(BUNDLE_PACKAGES)

.venv-gpu/installed: pyproject.toml | require-python
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --editable ".[gpu-check]"
	touch $@

.venv-demo/installed: pyproject.toml | require-python
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

# OpenVINO reports usage unless its telemetry package is absent.
# onnxruntime-extensions has no build for Python 3.14. The tests load only its shared library, which works from the 3.13 wheel.
.venv/installed-%: pyproject.toml | require-python
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/pip install --quiet --upgrade --no-deps --only-binary :all: --python-version 3.13 \
		--target "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" onnxruntime-extensions
	touch $@
