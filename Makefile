SHELL = bash
.SHELLFLAGS = -o pipefail -c
PYTHON ?= python3
PROFILE ?= quick
# To use an environment that is already set up: make gpu PY=python3 SETUP=
PY ?= .venv/bin/python
SETUP ?= .venv/installed
JOBS ?= 2
# For test-lowest and test-newest, which need uv. UV_TORCH_BACKEND=cpu in the environment saves some GB.
ENVS ?= build/envs
PYTHON_lowest ?= $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
PYTHON_newest ?= 3.15
# Each floor as a pin. uv's own lowest-direct takes a later version in silence if that resolves more easily.
PINS_lowest = $(shell sed -n '/^dependencies/,/^lint/p' pyproject.toml | grep -oE '[a-z0-9_-]+>=[0-9.]+' | tr '>' =)
# DEVICE=cpu rehearses `make gpu`, as far as a CPU allows.
DEVICE ?= cuda
GPU_JOBS ?= 8
GPU_PARTS = $(addprefix gpu-,faults arithmetic typical attention triton streams fp8 watch properties audit large screen speed)
LIMIT ?= 9m
REPORTS ?= build/gpu

.PHONY: run test test-lowest test-newest env-lowest env-newest lint lab scoreboard gate gpu gpu-present $(GPU_PARTS)

run: $(SETUP)
	$(PY) -m ulpcheck run

# Many tests start Python, which under PYTHONDONTWRITEBYTECODE would compile the source each time.
test: $(SETUP)
	$(PY) -m compileall -q ulpcheck props oracles benchmarks
	$(PY) -m pytest -n $(JOBS) --dist worksteal tests --hypothesis-profile $(PROFILE)
	$(PY) -m pytest -n $(JOBS) --dist loadfile --nbval --nbval-current-env \
		--nbval-sanitize-with notebooks/nbval.cfg notebooks

test-lowest test-newest: test-%: env-%
	$(MAKE) test PY=$(ENVS)/$*/bin/python SETUP=

# Made afresh each time, since an environment that is kept would keep its versions.
env-lowest env-newest: env-%:
	uv venv --clear --python $(PYTHON_$*) $(ENVS)/$*
	uv pip install --python $(ENVS)/$* --only-binary :all: --compile-bytecode -e ".[test]" $(PINS_$*)

lint: $(SETUP)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(dir $(PY))lint-imports

lab: $(SETUP)
	$(PY) -m pip install --quiet jupyterlab
	$(PY) -m jupyterlab notebooks

# The whole scoreboard, which the tests only sample. It fails on a miss or a false alarm.
scoreboard: $(SETUP)
	$(PY) -m benchmarks.scoreboard $(KERNELS:%='%')

# Counts the right verdicts against plain references. For a part: make gate KERNELS='pair/*' FLAGS='--json a.json'
gate: $(SETUP)
	$(PY) -m benchmarks.gate --jobs $(JOBS) $(FLAGS) $(KERNELS:%='%')

# Each part has a limit of time, and leaves its report in $(REPORTS) whatever the others find.
gpu: gpu-present
	$(MAKE) --keep-going --jobs 1 $(GPU_PARTS)

# Without the device every test would skip, and seem to pass.
gpu-present: $(SETUP)
	$(PY) -c "import torch; torch.zeros(1, device='$(DEVICE)')"
	mkdir -p $(REPORTS)

$(GPU_PARTS): export ULPCHECK_TESTED_DEVICE = $(DEVICE)
$(GPU_PARTS): export ULPCHECK_DIR = $(REPORTS)/cases
$(GPU_PARTS): export TRITON_INTERPRET = $(if $(filter cpu,$(DEVICE)),1,0)
$(GPU_PARTS): gpu-%: gpu-present
	rm -f $(REPORTS)/$*.*
	timeout --foreground --signal INT --kill-after 50s $(LIMIT) $(PY) -u -m $(part_$*) 2>&1 | tee $(REPORTS)/$*.txt

# pytest runs the tests in a worker, so that a crash does not cost its report.
tested = pytest -n 1 -m cuda -ra --tb=short --junitxml $(REPORTS)/$*.xml
judged = --device $(DEVICE) --json $(REPORTS)/$*.json
part_faults = $(tested) tests/torch_kernels/test_known_faults.py
part_arithmetic = $(tested) tests/oracles/test_cuda_arithmetic.py
part_typical = $(tested) tests/gpu/test_tensor_cores.py
part_triton = $(tested) tests/gpu/test_triton.py tests/gpu/test_autotuned.py
part_streams = $(tested) tests/gpu/test_streams.py
part_fp8 = $(tested) tests/gpu/test_float8.py
part_watch = $(tested) tests/gpu/test_watch.py
part_properties = $(tested) tests/torch_kernels/test_properties.py tests/props/huge/test_large_faults.py \
	-k "not test_torch_is_within"
part_attention = ulpcheck run scaled_dot_product_attention --jobs $(GPU_JOBS) $(judged)
part_audit = ulpcheck run --jobs $(GPU_JOBS) $(judged)
part_large = ulpcheck large layer_norm cross_entropy --dtype bfloat16 $(judged)
part_screen = $(tested) tests/props/verdicts/test_on_device.py
part_speed = benchmarks.speed device

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -r constraints.txt
	.venv/bin/pip install --quiet -c constraints.txt -e ".[test,lint]"
	touch $@
