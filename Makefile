PYTHON ?= python3
BIN := .venv/bin
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: gpu demo test lint results

demo: .venv/installed
	$(BIN)/bed-train DecisionAL-v0 --minutes 2 --out $(RUN)/tndp
	$(BIN)/bed-eval DecisionAL-v0 --agents random nearest gp-deig $(RUN)/tndp --out $(RUN)/comparison

test: .venv/installed
	$(BIN)/pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

results: .venv/installed
	$(BIN)/python -m results

gpu: .venv/installed
	$(BIN)/python -m results.gpu --out runs/gpu-$(shell date +%Y%m%d-%H%M%S).json

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
