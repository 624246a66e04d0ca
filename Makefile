MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
LIMIT ?= 1536MiB
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo serve test lint setup

demo: setup
	$(BIN)/python -m moe_server.demo --model "$(MODEL)" --memory-limit "$(LIMIT)"

serve: setup
	$(BIN)/moe-serve --model "$(MODEL)" --memory-limit "$(LIMIT)" $(FLAGS)

test: lint
	$(BIN)/pytest --durations=10 $(FLAGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/built

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/built: .venv/installed pyproject.toml setup.py $(wildcard moe_infinity/kernels/csrc/*)
	$(BIN)/pip install --no-deps -e .
	touch $@
