# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
IN_VENV := PATH="$(CURDIR)/$(BIN):$$PATH"
EDITABLE := $(IN_VENV) $(PIP) --no-build-isolation -C build-dir=build/make --editable
NATIVE := $(shell find csrc kvdecode -name '*.h' -o -name '*.cpp' -o -name '*.pyx')

export HF_HUB_DISABLE_TELEMETRY := 1
# Packages are installed without bytecode, and the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench bench-gpu build-macos demo install test test-arm test-gpu test-windows lint

demo: install
	$(BIN)/kvdecode generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" \
		--chat --precision int8 --max-tokens 200

install: .venv/.package

test: install .venv/.group-test
	$(BIN)/pytest $(ARGS)

# These need x86-64 Linux with apt and micromamba, and work in build/platforms, not in .venv.
test-windows test-arm build-macos:
	.ci/platforms $(lastword $(subst -, ,$@)) $(ARGS)

# Each peer gets an environment and its models under build/benchmarks, which take about 15 GB.
bench: install
	$(PIP) 'matplotlib>=3.8'
	$(BIN)/python -m benchmarks.compare $(ARGS)

# CUDA 13 needs driver 580 and compute capability 7.5. `make test-gpu CUDA=12` overrides the choice.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>&1 | \
	awk -F, 'NR == 1 && $$1 + 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? 13 : 12 }')
WITH_CUDA := $(addprefix .venv/.cuda,$(CUDA))

test-gpu: install .venv/.group-test $(WITH_CUDA)
	$(BIN)/python tests/gpu/run.py $(ARGS)

bench-gpu: install $(WITH_CUDA)
	$(if $(CUDA),,$(error nvidia-smi lists no GPU))
	$(MAKE) bench ARGS="--device cuda $(ARGS)"

# The compile database lists simd/table.cpp once per instruction set, and clang-tidy runs each.
lint: install .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(foreach system,win32 darwin,$(BIN)/mypy --platform $(system) --cache-dir /dev/null \
		--follow-imports silent kvdecode/platforms.py &&) true
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE)) $(wildcard tests/*/*.cpp tests/*/*.h)
	$(IN_VENV) cmake -S . -B build/lint -G Ninja --log-level=WARNING -DKVD_UNITY=OFF \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
		-Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
	echo $(filter csrc/%.cpp,$(NATIVE)) | \
		xargs -n 1 -P $$(getconf _NPROCESSORS_ONLN) $(BIN)/clang-tidy --quiet -p build/lint

# An editable install: Python edits need no step, and native ones an incremental build.
.venv/.package: .venv/.group-build CMakeLists.txt $(NATIVE) $(wildcard csrc/*/ csrc/*/*/)
	@echo "Compiling and installing kvdecode"
	$(EDITABLE) .
	@touch $@

# The test group has CUDA 13's CuPy, whose files are also those of CUDA 12's. Without a network
# the install may fail, and the tests then say what is missing.
.venv/.cuda%: .venv/.group-test | .venv/.package
	$(if $(filter 12,$*),$(BIN)/python -m pip uninstall --quiet --yes cupy-cuda12x cupy-cuda13x)
	-$(EDITABLE) '.[cuda$*]' && rm -f .venv/.cuda* && touch $@

.venv/.group-%: pyproject.toml .venv/.pip
	$(PIP) --no-compile --group $*
	@touch $@

.venv/.pip:
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	@touch $@
