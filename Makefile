# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
BUILD := build/make
NATIVE := $(shell find csrc kvdecode -name '*.h' -o -name '*.cpp' -o -name '*.pyx')

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo install test lint

demo: install
	$(BIN)/kvdecode generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" \
		--chat --precision int8 --max-tokens 200

install: .venv/.package

test: install .venv/.group-test
	$(BIN)/pytest $(ARGS)

# The compile database lists simd/table.cpp once per instruction set, and clang-tidy runs each.
lint: install .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE)) tests/abi/check.cpp
	echo $(filter csrc/%.cpp,$(NATIVE)) | \
		xargs -n 1 -P $$(getconf _NPROCESSORS_ONLN) $(BIN)/clang-tidy --quiet -p $(BUILD)

# An editable install: Python edits need no step, and native ones an incremental build.
.venv/.package: .venv/.group-build CMakeLists.txt $(NATIVE) $(wildcard csrc/*/ csrc/*/*/)
	@echo "Compiling and installing kvdecode"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable . \
		-C build-dir=$(BUILD) -C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
	@touch $@

.venv/.group-%: pyproject.toml .venv/.pip
	$(PIP) --group $*
	@touch $@

.venv/.pip:
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	@touch $@
