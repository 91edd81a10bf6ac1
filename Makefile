PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: serve test test-postgres test-services test-libraries lint bench soak

serve: .venv/.serve
	@exec $(BIN)/python manage.py serve --demo $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest --numprocesses 4 --dist worksteal -ra $(ARGS)

test-postgres: .venv/.test
	$(BIN)/python -m tests.support.postgres $(MAKE) test

test-services: .venv/.test
	$(BIN)/python -m pytest -m services -ra $(ARGS)

test-libraries: .venv/.test .venv/.libraries .venv/.generator
	$(BIN)/python -m pytest --numprocesses 2 -m libraries -ra tests/libraries $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.test
	$(BIN)/python -m tests.benchmarks $(ARGS)

soak: .venv/.test
	$(BIN)/python -m tests.soak $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# In an environment of its own, since it needs an older httpx than the tests do.
.venv/.generator: | $(BIN)/python
	$(PYTHON) -m venv .venv/generator
	.venv/generator/bin/pip install --quiet openapi-python-client==0.29.1
	@touch $@

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.test .venv/.lint .venv/.libraries: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@
