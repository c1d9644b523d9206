# Each target sets up .venv first. To use an environment that has the dependencies, pass VENV= (empty).
PYTHON ?= python3
VENV ?= .venv
RUN := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
READY := $(if $(VENV),$(VENV)/.ready)
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

ENGINES := vllm vllm-newest sglang
ENVIRONMENTS := .engines

.PHONY: demo test test-engines test-cuda12 lint wheel-check sanitize peers bench

demo: $(READY)
	printf '%s\n' "Explain what a GPU is." "Now say that in one sentence." | \
	  $(RUN) -m specialized_decode chat $(DEMO_MODEL) --temperature 0 --max-new-tokens 64

# Most GPU tests share the card. Those that depend on what the planner measures have it to themselves.
# Status 5 means that ARGS selected none of a group.
test: $(READY)
	$(RUN) -m pytest -q -m "gpu and not alone" -n auto --dist worksteal $(ARGS) || test $$? = 5
	$(RUN) -m pytest -q -m "gpu and alone" $(ARGS) || test $$? = 5
	$(RUN) -m pytest -q -m "not gpu" -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Each engine's own wheel, in an environment of its own (about 7 GB each), without a GPU.
test-engines: $(ENGINES:%=$(ENVIRONMENTS)/%/.ready)
	for engine in $(ENGINES); do for file in tests/real_engines/test_$${engine%-*}*.py; do \
	  SPECIALIZED_DECODE=1 CUDA_VISIBLE_DEVICES= HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo TRITON_INTERPRET=1 \
	  VLLM_TARGET_DEVICE=cpu VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 \
	    $(ENVIRONMENTS)/$$engine/bin/python -m pytest -q $$file $(ARGS) || exit; \
	done; done

$(ENVIRONMENTS)/%/.ready: tests/real_engines/install.py pyproject.toml
	$(PYTHON) -m venv $(ENVIRONMENTS)/$*
	$(ENVIRONMENTS)/$*/bin/python tests/real_engines/install.py $*
	touch $@

# Beside a CUDA 12.8 build of torch, in an environment of its own (about 7 GB), without a GPU.
test-cuda12:
	bash .ci/check-cuda12 $(PYTHON) $(ENVIRONMENTS)/cuda12

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(if $(VENV),$(VENV)/bin/)lint-imports

wheel-check: $(READY)
	bash .ci/check-install $(RUN)

# Needs a GPU and the CUDA toolkit. Without torch's allocator, memcheck sees where each tensor ends.
# The names are those of our CUDA and Triton kernels. The tests left out take minutes, and repeat what others launch.
# API errors are off because cuda-bindings probes the driver for functions that it may lack; the launcher checks its own calls.
# racecheck aborts in a stock BF16 GEMM of the experts' prefill, even with no kernel of ours in the process.
sanitize: $(READY)
	for tool in memcheck racecheck; do \
	  test $$tool = racecheck && skip=--deselect=tests/kernels/test_experts.py::test_prefill; \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no --kernel-name 'regex=^(sd)?_[a-z]' \
	    $(RUN) -m pytest -q -m gpu -k "cuda and not (distribution or slow_decay or in_a_fixed_order or skips_and_branches)" $$skip tests/kernels || exit; \
	done

peers: $(READY)
	$(RUN) -m bench.peers

bench: peers $(READY)
	$(RUN) -m bench.step $(ARGS)

# dflash is the tests' oracle for DFlash drafters. Its pins conflict with the others', and serve only its commands.
$(VENV)/.ready: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --editable ".[dev]"
	$(RUN) -m pip install --quiet --no-deps dflash==0.1.0
	touch $@
