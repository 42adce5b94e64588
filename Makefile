# Everything is installed into .venv on first use. `make demo` is the place to start.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
DEMO_MODEL := distilbert/distilbert-base-cased-distilled-squad
NEURAL_ENGINE := build/neural-engine/bin/python
WITH_ENGINE := NEURAL_ENGINE_PYTHON=$(CURDIR)/$(NEURAL_ENGINE)
EXTRAS := $(VENV)/.core $(VENV)/.extra-all
NATIVE := $(shell find native -name '*.h' -o -name '*.cpp')

.PHONY: setup demo test test-slow conformance fuzz dist lint format bench sparse pruning interchange debugger compressing accuracy closeness compiling formats throughput soak search schedule sweep clean

setup: $(VENV)/.core $(VENV)/.extra-torch

demo: $(if $(wildcard $(VENV)/.extra-*),$(VENV)/.core,$(VENV)/.demo)
	@mkdir -p build
	$(BIN)/octavo compile $(DEMO_MODEL) -o build/squad.octavo
	$(BIN)/octavo run build/squad.octavo --question "Which rivers meet in Lyon?" \
		--context "Lyon is a city in France. It grew up where the Rhône and the Saône meet."

test: $(EXTRAS) $(VENV)/.group-test $(NEURAL_ENGINE)
	OMP_NUM_THREADS=1 $(WITH_ENGINE) $(BIN)/pytest -m "not slow and not conformance" --numprocesses 2 --dist loadfile

test-slow: $(EXTRAS) $(VENV)/.group-test $(VENV)/.group-dist
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "slow and not conformance" --numprocesses 2 --dist loadfile

conformance: $(EXTRAS) $(VENV)/.group-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -m conformance tests/conformance --numprocesses 2 --dist loadfile

# Fresh seeds each time, unless SEED repeats a run.
CASES ?= 5000
SEED ?= $(shell date +%s)
fuzz: $(EXTRAS) $(VENV)/.group-test
	cd tests && ../$(BIN)/python -m fuzz --first $(SEED) --cases $(CASES)
	FIRST_SEED=$(SEED) SANITIZED_CASES=$$(($(CASES) / 5)) $(BIN)/pytest tests/builds/test_sanitizers.py

# The wheel is built from the sdist. On Linux, auditwheel then gives it the oldest manylinux tag that it meets.
dist: $(VENV)/.group-dist
	rm -rf dist
	$(BIN)/python -m build
ifeq ($(shell uname),Linux)
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl
endif

lint: $(EXTRAS) $(VENV)/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.group-lint
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

NEEDS_DATA = $(if $(DATA),,$(error Name the data folder, as in: make $@ DATA=path. See docs/performance.md))

bench: setup $(VENV)/.group-bench
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.speed $(DATA) $(ONLY)

sparse: setup $(VENV)/.group-bench $(NEURAL_ENGINE)
	$(NEEDS_DATA)$(WITH_ENGINE) $(BIN)/python -m benchmarks.sparse $(DATA) $(ONLY)

pruning: setup
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.pruning $(DATA) $(ONLY)

interchange: $(EXTRAS)
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.interchange $(DATA) $(ONLY)

debugger: setup $(VENV)/.group-bench
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.debugger $(DATA) $(ONLY)

compressing: setup
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.compressing $(DATA) $(ONLY)

accuracy: setup
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.accuracy $(DATA) $(ONLY)

closeness: setup $(VENV)/.group-bench
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.closeness $(DATA) $(ONLY)

compiling: setup
	$(BIN)/python -m benchmarks.compiling . $(ONLY)

formats: setup
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.formats $(DATA) $(ONLY)

throughput: $(EXTRAS) $(VENV)/.group-test
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.throughput $(DATA) $(ONLY)

soak: $(EXTRAS) $(VENV)/.group-test
	$(BIN)/python -m benchmarks.serving.soak

search: $(EXTRAS) $(VENV)/.group-bench build/backends/onnx build/backends/openvino
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.search $(DATA) $(ONLY)

schedule: setup
	$(NEEDS_DATA)$(BIN)/python -m benchmarks.schedule $(DATA) $(ONLY)

sweep: setup
	$(BIN)/python -m benchmarks.sweep $(ONLY)

# Intel's engine needs NumPy 1, so it gets an environment of its own. It is built for x86-64 Linux only.
$(NEURAL_ENGINE):
	$(PYTHON) -m venv build/neural-engine
	$@ -m pip install --quiet --no-deps --only-binary :all: intel-extension-for-transformers==1.4.2 "numpy<2" \
		|| echo "Neural Engine is not available here, so what needs it will be skipped."

# sentence-transformers' int8 back ends need older versions of transformers than Octavo does. That for ONNX holds the
# library itself at 5. The torchvision that comes with the other may be for another build of PyTorch.
build/backends/onnx:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==2.13.0 sentence-transformers==5.7.0 "optimum-onnx[onnxruntime]==0.1.0" transformers==4.57.6

build/backends/openvino:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==2.13.0 "sentence-transformers[openvino]==6.3.0" optimum-intel==2.4.0 datasets
	$@/bin/pip uninstall --quiet --yes torchvision

clean:
	rm -rf build $(VENV)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --compile "pip>=25.1"
	@touch $@

.PRECIOUS: $(VENV)/.group-% $(VENV)/.extra-%
$(VENV)/.group-%: pyproject.toml constraints.txt $(VENV)/.created
	$(PIP) --compile --group $*
	@touch $@

INSTALL = PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation -C cmake.define.OCTAVO_WERROR=$(if $(CI),ON,OFF) \
	-C cmake.define.OCTAVO_QUICK=$(if $(filter %.demo,$@),ON,OFF) --editable
# PyTorch downloads while the native core builds. Its own dependencies come next, so pip should not yet miss them.
CORE_AND_TORCH = ($(BIN)/python scripts/install_torch.py --quiet --no-compile; $(PIP) --no-deps torch) & \
	$(INSTALL) . --no-warn-conflicts; built=$$?; wait; exit $$built

$(VENV)/.core: $(VENV)/.group-build CMakeLists.txt $(NATIVE)
	$(CORE_AND_TORCH)
	@touch $@

# Byte code is written on all cores at the end, which is quicker than pip's one. Some packages have files that fail.
$(VENV)/.extra-%: pyproject.toml constraints.txt | $(VENV)/.core
	$(INSTALL) ".[$*]"
	$(BIN)/python -W ignore -m compileall -qq -j0 src $(VENV)/lib || true
	@touch $@

# The least that compiles a model of transformers, and runs it fast on this CPU.
$(VENV)/.demo: $(VENV)/.group-build CMakeLists.txt $(NATIVE)
	$(CORE_AND_TORCH)
	$(PIP) --group demo
	@touch $@
