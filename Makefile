PYTHON ?= python3
BIN := .venv/bin
# A folder of .npz files, described in docs/benchmarks.md. Without it, data comes from OpenML.
DATA ?=
# The arguments of pytest, such as a few test files.
TESTS ?= -n 2 --dist worksteal

.PHONY: demo postgres test test-oldest lint docs benchmarks

demo: .venv/runtime.stamp
	$(BIN)/python -m metriclearn

# The server that the tests of the PostgreSQL store start. They are skipped without it.
postgres: .postgres/bin/pg_ctl

.postgres/bin/pg_ctl:
	micromamba create -q -y -p $(CURDIR)/.postgres -c conda-forge postgresql pgvector

test: .venv/dev.stamp
	$(BIN)/python -m pytest -q $(TESTS)

# Every "name>=version" of setup.cfg is installed at exactly that version.
# The oldest scikit-learn cannot read the column names of polars 2.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -nE 's/^ +([A-Za-z0-9_.-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg > .venv-oldest/floors.txt
	.venv-oldest/bin/pip install -q -c .venv-oldest/floors.txt -e '.[test]' 'polars<2'
	.venv-oldest/bin/python -m pytest -q $(TESTS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.stamp
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

benchmarks: .venv/dev.stamp .venv-peers/peers.stamp
	$(BIN)/pip install -q -e '.[benchmarks]'
	$(BIN)/python -m benchmarks $(if $(DATA),--data $(DATA)) $(SUITES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime.stamp: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev.stamp: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/runtime.stamp

.venv-peers/peers.stamp: benchmarks/peers-requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q -r $<
	touch $@
