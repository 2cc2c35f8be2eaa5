# Each target installs what it needs in VENV. PYTHON selects the interpreter, 3.14 or later: make test PYTHON=python3.15
ifndef PYTHON
PYTHON := $(shell .ci/find-python 3.14 3.15 2> /dev/null || echo python3)
endif
# A name such as python3.15 is resolved first, since a pyenv shim obeys .python-version.
INTERPRETER := $(shell .ci/find-python $(PYTHON:python%=%) 2> /dev/null || echo $(PYTHON))
VERSION := $(shell $(INTERPRETER) -c 'import sys; print(*sys.version_info[:2], sep=".")')
VENV ?= .venv
BIN := $(VENV)/bin
DATA ?= data
# The tests start hundreds of processes, which would each compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install-torch test test-slow test-spark test-postgres test-gensim lint bench

# An environment of another Python version is replaced.
$(VENV)/has-python-$(VERSION):
	$(INTERPRETER) -m venv $(if $(shell grep -sL '^version.* = $(VERSION)' $(VENV)/pyvenv.cfg),--clear) $(VENV)
	touch $@

$(VENV)/has-hiersql: pyproject.toml $(VENV)/has-python-$(VERSION)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-dev: $(VENV)/has-hiersql
	$(BIN)/python -m pip install --quiet --editable '.[dev,postgres,retail,sqlite]'
	touch $@

$(VENV)/has-spark: $(VENV)/has-dev
	$(BIN)/python -m pip install --quiet --editable '.[spark]'
	touch $@

# Optional: `test` and `test-slow` then include the tests of sasrec. On Linux, torch brings 3 GB of CUDA libraries.
$(VENV)/has-torch: $(VENV)/has-dev
	$(BIN)/python -m pip install --quiet --editable '.[torch]'
	touch $@

install-torch: $(VENV)/has-torch

# Side environments, for the packages that PyPI has for no Python version later than SIDE_VERSION.
SIDE_VERSION := 3.13
.venv-peers/has-requirements: SIDE_VERSION := 3.14
.venv-%/has-requirements: benchmarks/requirements-%.txt
	python=$$(.ci/find-python $(SIDE_VERSION)) && "$$python" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

demo: $(VENV)/has-hiersql
	$(BIN)/hiersql demo

test: $(VENV)/has-dev
	$(BIN)/pytest --numprocesses auto --dist loadfile --quiet

test-slow: $(VENV)/has-dev
	$(BIN)/pytest --quiet -m "(costly or slow) and not spark"

# These tests start a cluster of two executors on this machine, which needs Java 17 or 21.
test-spark: $(VENV)/has-spark
	$(BIN)/pytest --quiet -m spark

# These tests start a PostgreSQL server on loopback, in a temporary directory. They need its programs initdb and pg_ctl.
test-postgres: $(VENV)/has-dev
	$(BIN)/pytest --quiet -m postgres

test-gensim: $(VENV)/has-dev .venv-gensim/has-requirements
	HIERSQL_GENSIM_PYTHON=$(CURDIR)/.venv-gensim/bin/python $(BIN)/pytest --quiet -m gensim

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# DATA is the directory with Gowalla and MovieLens. BENCH_OPTIONS selects jobs and data sets, as in BENCH_OPTIONS='--data small'.
bench: $(VENV)/has-dev .venv-peers/has-requirements .venv-rectools/has-requirements
	$(BIN)/python -m benchmarks.peers $(DATA) $(BENCH_OPTIONS)
