# Each target builds the environment that it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. `make TORCH=torch check` takes the newest instead.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# The targets of the CPU rows of ci/matrix.toml, and where their reports go.
CPU_ROWS := triton pallas vllm@0.35.0 sglang@1.0.1 torch cuda openvino@2026.5.1
kernels.vllm@0.35.0 := paged_attention cache_write merge_states
kernels.sglang@1.0.1 := extend merge_states cp_split cp_query_lens
# On a busy machine, torch.compile can take more than the default minute.
flags.torch := --timeout 300
EVIDENCE := reports/ci

.PHONY: check test lint audit evidence gate $(CPU_ROWS)

check: $(VENV)/.triton
	$(BIN)/oracle check --target triton --effort quick

# A third process fills the time that tests spend waiting for workers.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 3 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

audit: $(VENV)/.triton
	$(BIN)/oracle audit

# One worker each, so that `make -j` fills the cores. The gate judges the reports.
evidence: $(CPU_ROWS)
$(CPU_ROWS): $(VENV)/.dev
	-$(BIN)/oracle check $(addprefix --target ,$(or $(addprefix $@:,$(kernels.$@)),$@)) \
		--effort quick --jobs 1 --known ci/known.toml --out $(EVIDENCE)/$@ $(flags.$@)

gate: evidence
	$(BIN)/oracle gate $(EVIDENCE) reports/h100

$(VENV)/.triton: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[triton]'
	touch $@

$(VENV)/.dev: $(VENV)/.triton
	$(BIN)/pip install --quiet --editable '.[triton,cuda,tpu,models,dev]'
	touch $@
