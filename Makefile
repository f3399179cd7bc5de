# `make demo` and `make test` each create .venv first, from the versions in constraints.txt.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadscope --no-loadscope-reorder

.PHONY: demo test test-slow test-all lint install constraints

demo: $(INSTALLED)
	$(BIN)/cas search --base bert-tiny --data ptb --space examples/demo.toml --steps 1000 --budget 9min

test: $(INSTALLED)
	$(PYTEST) -m 'not slow'

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-all: test test-slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "CAS needs Python 3.11 or later: try make PYTHON=python3.11" >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[formats,lora,onnx,ptb,postgres,dev]'
	@touch $@

# Pin what a new environment resolves to today, keeping the line for torch.
constraints:
	rm -rf build/pins
	$(PYTHON) -m venv build/pins
	grep -E '^(#|torch==)' constraints.txt > build/pins/kept.txt
	build/pins/bin/pip install --quiet --constraint build/pins/kept.txt --editable '.[formats,lora,onnx,ptb,postgres,dev]'
	build/pins/bin/pip freeze --exclude-editable | grep -viE '^(torch==|nvidia|cuda|triton)' \
		| cat build/pins/kept.txt - > constraints.txt
