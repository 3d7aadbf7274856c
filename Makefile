PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint $(CONSTRAINTS)
# Python compiles a module when it is first imported, which most installed ones never are. The
# tests' child processes need that bytecode to be kept.
unexport PYTHONDONTWRITEBYTECODE
COMPILE := $(BIN)/python -W ignore -m compileall -qq -x '/tests/' $(VENV)/lib || true
# Each process starts on its own half of the tests, and takes from the other's when it is done.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

GPU_PARTS := exchange streams cupy casts promotion references precision \
	ops edges to-torch to-jax to-tensorflow to-onnx

.PHONY: demo test-quick test test-full test-installs test-oldest test-gpu lint benchmark

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test-quick: $(VENV)/.dev
	$(PYTEST) @tests/quick.txt

test: $(VENV)/.dev
	$(PYTEST)

test-full: $(VENV)/.dev
	$(PYTEST) --dist loadfile --full

test-installs: $(VENV)/.dev
	$(PYTEST) --dist load --installs tests/test_installs.py

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# These run in the caller's own environment, since constraints.txt pins the CPU builds.
GPU_TESTS = PYTHONPATH="$(CURDIR):$(CURDIR)/adapters$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest \
	$(if $(filter cpu,$(DEVICE)),--twins,--gpu)

# A failure in one part does not keep the others from running.
test-gpu:
	$(MAKE) --keep-going $(GPU_PARTS:%=test-gpu-%)

test-gpu-to-%:
	$(GPU_TESTS) tests/gpu/test_routes.py -k to_$*

test-gpu-%:
	$(GPU_TESTS) tests/gpu/test_$*.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python benchmarks/inspect_cost.py
	$(BIN)/python benchmarks/check_cost.py
	$(BIN)/python benchmarks/weights_cost.py
	$(BIN)/python benchmarks/decoding_cost.py
	$(BIN)/python benchmarks/tensor_cost.py
	$(BIN)/python benchmarks/typed_cost.py
	$(BIN)/python benchmarks/compare_cost.py
	$(BIN)/python benchmarks/converted_cost.py
	$(BIN)/python benchmarks/verification_cost.py
	$(BIN)/python benchmarks/conversion_memory.py
	$(BIN)/python benchmarks/precision_cost.py
	$(BIN)/python benchmarks/int4_cost.py
	$(BIN)/python benchmarks/hugging_face_cost.py

# torch goes in first and alone, so that no other package's range picks a different build.
$(VENV)/.torch: $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.exit("dltypes needs Python 3.11 or newer: set PYTHON=" * (sys.version_info < (3, 11)) or None)'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(shell grep '^torch==' $(CONSTRAINTS))
	touch $@

$(VENV)/.demo: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable '.[torch,onnxruntime]'
	touch $@

# pip uses one core, so torch is compiled meanwhile.
$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	($(COMPILE)) & $(INSTALL) --editable '.[all,dev]'; status=$$?; wait; exit $$status
	touch $@
