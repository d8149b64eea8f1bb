# Each target builds the environment that it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. `make TORCH=torch check` takes the newest instead.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# Every worker would otherwise compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
# The targets of the CPU rows of ci/matrix.toml, and where their reports go.
CPU_ROWS := triton pallas vllm@0.36.0 sglang@1.0.1 torch cuda openvino@2026.5.1
# The flags for the kernels that a target's first row lists, or else for the whole target.
targets = $(shell $(PYTHON) -c 'import tomllib; \
	row = next(x for x in tomllib.load(open("ci/matrix.toml", "rb"))["row"] if x["target"] == "$1"); \
	print(*[f"--target $1:{name}" for name in row.get("kernels", ())] or ["--target $1"])')
# On a busy machine, torch.compile can take more than the default minute.
flags.torch := --timeout 300
flags.cuda := --compile-only
EVIDENCE := reports/ci
# The laws on each of our kernels, the manual's commands, and other tests that start many checks.
LONG_TESTS := properties/test_targets.py tests/test_docs.py tests/engine/test_scale.py \
	tests/test_bench.py tests/test_examples.py tests/traffic/test_model.py \
	tests/traffic/test_inputs.py tests/runtimes/test_suites.py tests/test_scripts.py \
	tests/targets/test_sglang_and_vllm.py tests/test_mutants.py tests/scenarios/test_hybrid.py \
	tests/models/test_families.py tests/models/test_every_family.py tests/test_cli.py \
	tests/test_plugin.py tests/test_bisect.py properties/test_serving.py
# `make evidence` tries every law on these kernels, so `make evidence test-long` does not do it twice.
searched = $(foreach each,$(filter-out --target,$(call targets,triton)) pallas, \
	--deselect 'properties/test_targets.py::test_the_kernel_keeps_the_law[$(subst :,-,$(each))-')

.PHONY: check test test-long test-cuda test-tpu lint audit defects evidence gate $(CPU_ROWS)

check: $(VENV)/.triton
	$(BIN)/oracle check $(call targets,triton) --effort quick

# A third process fills the time that tests spend waiting for workers.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 3 --dist loadfile $(addprefix --ignore ,$(LONG_TESTS))

test-long: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile $(LONG_TESTS) $(if $(filter evidence,$(MAKECMDGOALS)),$(searched))

# The tests of the two optional compilers. Without one, `make test` says that they did not run.
test-cuda: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable '.[cuda]'
	$(BIN)/pytest -q tests/targets/test_cuda*.py

test-tpu: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable '.[tpu]'
	$(BIN)/pytest -q tests/runtimes/test_suites.py -k tpu_compilation

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

audit: $(VENV)/.triton
	$(BIN)/oracle audit

# Runs each script in reports/defects that needs no GPU.
defects: $(VENV)/.dev
	$(BIN)/pytest -q ci/defects.py

# One worker each, so that `make -j` fills the cores. The gate judges the reports.
evidence: $(CPU_ROWS)
$(CPU_ROWS): $(VENV)/.dev
	-$(BIN)/oracle check $(call targets,$@) --effort quick --jobs 1 \
		--known ci/known.toml --out $(EVIDENCE)/$@ $(flags.$@)

gate: evidence
	$(BIN)/oracle gate $(EVIDENCE) reports/h100

$(VENV)/.triton: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[triton]'
	touch $@

$(VENV)/.dev: $(VENV)/.triton
	$(BIN)/pip install --quiet --editable '.[triton,pallas,models,dev]'
	$(BIN)/pip install --quiet --editable '.[cuda]' || echo 'Going on without NVRTC.'
	touch $@
