# Each target installs what it needs: Python packages into .venv, and other programs into .tools.

PYTHON_VERSION := $(shell cat .python-version)
# Looked for only when .venv has to be made. `make PYTHON=...` names another.
PYTHON = $(or $(shell scripts/find-python.sh),$(error monitord needs Python $(PYTHON_VERSION) with its venv module. \
	Get it with `uv python install $(PYTHON_VERSION)`, `pyenv install $(PYTHON_VERSION)` or from python.org))
unexport PYTHON
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
PYTEST := "$(BIN)/pytest" -q
SLOW := tests/agents tests/fleet tests/packaging

.PHONY: demo test test-agents test-fleet test-packaging test-portable lint soak bench

demo: .venv/installed
	@sh fixtures/demo.sh

test: .venv/installed-dev
	tests/prchecks/setup.sh
	$(PYTEST) -n 2 $(addprefix --ignore=,$(SLOW))

# The real Claude Code, Codex and opencode, against a mock model. Needs Linux, Node.js and tmux.
test-agents: .venv/installed-dev
	tests/agents/setup.sh
	tests/agents/run.sh

# Three daemons and a real PostgreSQL.
test-fleet: .venv/installed-dev
	tests/fleet/setup.sh
	$(PYTEST) tests/fleet

# Installs a built wheel, the last commit and the checkout by the README's commands, and tests this file.
test-packaging: .venv/installed-dev
	$(PYTEST) tests/packaging

# With the Linux-only calls switched off, as on macOS, and the usual soft limit on open files.
test-portable: .venv/installed-dev
	ulimit -Sn 1024 && MONITORD_PORTABLE=1 $(PYTEST) -n 2 tests/core tests/goals

lint: .venv/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict monitord
	"$(BIN)/lint-imports"

soak: .venv/installed-dev
	"$(BIN)/python" -m tests.soak $(ARGS)

bench: .venv/installed-dev
	bench/setup.sh
	"$(BIN)/python" -m bench $(ARGS)

# A .venv is made anew if it has another Python, has lost its own, or was made in another folder.
WANTED := $(if $(filter command line,$(origin PYTHON)),$(shell "$(PYTHON)" -V),Python $(PYTHON_VERSION).)
ifeq ($(shell "$(BIN)/python" -V 2>&1 | grep -qF '$(WANTED)' && grep -qsF "$(BIN)/python" .venv/bin/pip && echo fits),)
.PHONY: .venv/pyvenv.cfg
endif

.venv/pyvenv.cfg:
	"$(PYTHON)" -m venv --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml .venv/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
