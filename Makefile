MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
LIMIT ?= 1536MiB
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo serve test test-tools ecosystem agents gpu gpu-setup lint setup

demo: setup
	$(BIN)/python -m moe_server.demo --model "$(MODEL)" --memory-limit "$(LIMIT)"

serve: setup
	$(BIN)/moe-serve "$(MODEL)" --memory-limit "$(LIMIT)" $(FLAGS)

# Each lane is a pytest process, the longest first. Three run at a time, so threads must not spin.
LANES := models real kernels servers rest stand-in
models := tests/hf
real := tests/test_granite.py tests/test_readme.py tests/test_packaging.py tests/distributed tests/perf
kernels := tests/kernels tests/checkpoint tests/text
servers := tests/server tests/client tests/engine tests/state
rest := $(addprefix --ignore=,$(models) $(real) $(kernels) $(servers))
stand-in := tests/gpu

test:
	$(MAKE) -j2 --output-sync test-tools setup .venv/triton-language
	$(BIN)/python -m compileall -q client converter moe_infinity perf server
	OMP_WAIT_POLICY=passive $(MAKE) -j3 -k --output-sync $(addprefix lane-,$(LANES)) lint

# These compute on tiny tensors, for which a second thread costs more than it gives.
lane-models lane-kernels: export OMP_NUM_THREADS = 1

# They are written for the CPU, which `device: auto` would pass over. `make gpu` tests a GPU.
lane-%: export CUDA_VISIBLE_DEVICES =

lane-%:
	$(BIN)/pytest -p no:cacheprovider --durations=10 $($*)

# Debian's names. Elsewhere, install their likes and run `make test TEST_TOOLS=`.
TEST_TOOLS ?= build-essential gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user libsimde-dev \
	iproute2 chromium $(shell docker compose version > /dev/null 2>&1 || echo docker-compose)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

test-tools:
	@missing=$$(for name in $(TEST_TOOLS); do \
		dpkg -s $$name 2> /dev/null | grep -q 'ok installed' || echo $$name; done); \
	[ -z "$$missing" ] || { $(SUDO) apt-get update -q && $(SUDO) apt-get install -y -q $$missing; }

# Other people's clients and quantisers, in an environment of their own that also sees ours.
# They bring an older transformers and hub, which must not hide the ones that we run on.
ecosystem: agents
	$(PYTHON) -m venv .venv/ecosystem
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> $$(echo .venv/ecosystem/lib/*/site-packages)/project.pth
	.venv/ecosystem/bin/pip install 'numpy<2' 'pyarrow<24' \
		langchain-openai==1.8.11 'lm_eval[api]==0.4.13' openai-agents==0.28.0 \
		compressed-tensors==0.21.0 nvidia-modelopt==0.49.0
	.venv/ecosystem/bin/pip install --no-deps --no-build-isolation autoawq==0.2.9
	.venv/ecosystem/bin/pip uninstall -y transformers huggingface_hub
	ln -sf ../../bin/moe-serve .venv/ecosystem/bin/
	.venv/ecosystem/bin/python -m pytest tests/ecosystem --ignore $(AGENT_TESTS)

# Coding agents, in a network namespace that has only loopback. This needs Node.js 20.
AGENTS := @openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5 \
	@qwen-code/qwen-code@0.24.4
AGENT_TESTS := tests/ecosystem/test_coding_agents.py

agents: setup test-tools
	npm install --prefix .venv/agents $(AGENTS)
	$(BIN)/python -c "from moe_perf import llama_build; llama_build.chat_templates()"
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest -rP --show-capture=stdout $(AGENT_TESTS)'

# This needs no network. Its environment also sees the packages of $(PYTHON), which must have torch,
# and takes what those lack from $(WHEELS).
WHEELS ?= wheels
GPU := .venv/gpu
OFFLINE = $(GPU)/bin/python -m pip install -q --no-compile --no-index --find-links $(WHEELS)
GPU_TESTS ?= tests/gpu -m "not ci_only"

gpu-setup:
	$(PYTHON) -m venv --without-pip $(GPU)
	$(PYTHON) -c "import site; print('import site', *(f'site.addsitedir({x!r})' for x in site.getsitepackages()), sep='; ')" \
		> $$(echo $(GPU)/lib/*/site-packages)/host.pth
	$(OFFLINE) 'setuptools>=77'
	$(OFFLINE) --no-build-isolation -e '.[gpu-check]'

gpu: gpu-setup
	OMP_NUM_THREADS=1 $(GPU)/bin/python -m pytest -q -n auto -p no:cacheprovider $(GPU_TESTS)
	$(GPU)/bin/python tests/gpu/figures.py $(FLAGS)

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

.venv/built: .venv/installed pyproject.toml setup.py $(wildcard $(addsuffix .[ch],moe_infinity/csrc/* moe_infinity/csrc/*/* moe_infinity/csrc/*/*/* server/*/*))
	$(BIN)/pip install --no-deps -e .
	touch $@

# OpenAI's Triton, for the tests of the GPU's kernels. A CUDA build of torch brings its own.
.venv/triton-language: .venv/installed
	$(BIN)/pip install --no-deps --upgrade --target $@ triton==3.7.1
	touch $@
