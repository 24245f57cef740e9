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
RESOLUTION_lowest = lowest-direct
RESOLUTION_newest = highest
GPU_JOBS ?= 8
REPORTS ?= build/gpu

.PHONY: run test test-lowest test-newest env-lowest env-newest lint lab gpu

run: $(SETUP)
	$(PY) -m ulpcheck run

test: $(SETUP)
	$(PY) -m pytest -n $(JOBS) --dist worksteal tests --hypothesis-profile $(PROFILE)
	$(PY) -m pytest --nbval --nbval-current-env notebooks

test-lowest test-newest: test-%: env-%
	$(MAKE) test PY=$(ENVS)/$*/bin/python SETUP=

# Made afresh each time, since an environment that is kept would keep its versions.
env-lowest env-newest: env-%:
	uv venv --clear --python $(PYTHON_$*) $(ENVS)/$*
	uv pip install --python $(ENVS)/$* --resolution $(RESOLUTION_$*) --only-binary :all: -e ".[test]"

lint: $(SETUP)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(dir $(PY))lint-imports

lab: $(SETUP)
	$(PY) -m pip install --quiet jupyterlab
	$(PY) -m jupyterlab notebooks

# Each part writes its report whatever the others find. The audit stands for the property runs.
gpu: $(SETUP)
	status=0; \
	$(PY) -m ulpcheck run --device cuda --jobs $(GPU_JOBS) --json $(REPORTS)/audit.json || status=$$?; \
	[ $$status != 2 ] || exit 2; \
	$(PY) -m pytest tests -m cuda -k "not test_torch_is_within" --junitxml $(REPORTS)/tests.xml || status=1; \
	$(PY) -m ulpcheck large layer_norm cross_entropy --device cuda --dtype bfloat16 \
		--json $(REPORTS)/large.json || status=1; \
	exit $$status

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -r constraints.txt
	.venv/bin/pip install --quiet -c constraints.txt -e ".[test,lint]"
	touch $@
