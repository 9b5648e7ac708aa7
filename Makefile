PYTHON ?= python3
# The compiler wheels exist only for Linux and Windows. Elsewhere the CPU backend is all there is.
CUDA := $(if $(filter Darwin,$(shell uname -s)),,cu13)
DEMO := .venv-demo/bin
TEST := .venv-test/bin
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(TEST)/pytest
PARALLEL := -n auto --maxprocesses=16 --dist worksteal
comma := ,

.PHONY: demo test kernels test-gpu stress lint test-mutations test-versions test-vllm

demo: .venv-demo/installed
	$(DEMO)/ssdnumba run --iterations=10

test: .venv-test/installed
	$(PYTEST) $(PARALLEL) -m "not mutation and not other_gpus"

test-mutations: .venv-test/installed
	$(PYTEST) $(PARALLEL) -m mutation tests/test_mutations.py

kernels: .venv-test/installed
	$(TEST)/ssdnumba precompile --dstate 64 128 192 256 --dtype bfloat16 float16 --chunked --mamba3 --backward

test-gpu: kernels
	$(PYTEST) $(PARALLEL) --require-gpu -m gpu

# The properties draw new examples in each run, so they are the likeliest to fail and come first.
stress: kernels
	$(PYTEST) $(PARALLEL) --require-gpu -m "gpu and hypothesis" --hypothesis-profile=stress --hypothesis-show-statistics --timeout=3600
	$(PYTEST) $(PARALLEL) --require-gpu tests/stress/test_sanitizer.py tests/stress/test_every_variant.py
	$(PYTEST) $(PARALLEL) --require-gpu tests/stress/test_loss_curves.py tests/stress/test_exits.py
	$(PYTEST) --require-gpu tests/stress/test_repeats.py

# The ends of the ranges in pyproject.toml. `test` has the oldest transformers without `kernels`, and the newest numba.
test-versions: .venv-test/installed
	$(PYTEST) $(PARALLEL) -m other_gpus
	$(call beside_transformers,oldest,"transformers[kernels]==5.17.0")
	$(call beside_transformers,newest,"transformers[kernels]<6")
	$(call build_with,oldest,cu13,numba==0.65.0 cuda-core==1.2.0 cuda-bindings==13.0.3 cuda-toolkit==13.0.2 "nvidia-nvjitlink==13.0.*")
	$(call build_with,cu12,cu12,)

# Not in CI: vLLM and what it needs take several GB. The oldest release is VLLM=0.33.
VLLM ?= 0.36
test-vllm:
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet "vllm==$(VLLM).*" --editable ".[cu13,test]"
	.venv-vllm/bin/pytest tests/adapters/test_vllm.py tests/adapters/test_vllm_layer.py
	.venv-vllm/bin/pytest $(PARALLEL) tests/adapters/test_vllm_engine.py

define beside_transformers
	$(TEST)/pip install --quiet --upgrade --target .venv-transformers-$(1) $(2)
	PYTHONPATH=.venv-transformers-$(1) $(PYTEST) $(PARALLEL) tests/adapters/hf
endef

define build_with
	$(PYTHON) -m venv .venv-$(1)
	.venv-$(1)/bin/pip install --quiet --editable ".[$(2),test]" $(3)
	.venv-$(1)/bin/pytest $(PARALLEL) tests/test_machine_code.py -m main_kernels
endef

lint: .venv-test/installed
	$(TEST)/ruff check .
	$(TEST)/ruff format --check .
	$(TEST)/mypy
	$(TEST)/lint-imports

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/pip install --quiet --editable ".$(if $(CUDA),[$(CUDA)])"
	touch $@

.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv .venv-test
	$(TEST)/pip install --quiet torch==2.13.0
	$(TEST)/pip install --quiet --editable ".[dev$(if $(CUDA),$(comma)$(CUDA))]"
	touch $@
