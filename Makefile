PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu')

.PHONY: setup demo test test-cpp test-install test-torch lint format bench clean

.venv/installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-build-isolation --no-deps -e .
	touch $@

setup: .venv/installed
	@$(BIN)/python mesh/_build.py >/dev/null

demo: setup
	$(BIN)/mesh run -n 4 examples/ring.py
	$(BIN)/mesh run -n 2 examples/digits.py

test: setup
	$(BIN)/pytest -q

# The engine without torch, under the sanitizers.
test-cpp: sanitize-address sanitize-thread

sanitize-address: SANITIZERS = address,undefined
sanitize-thread: SANITIZERS = thread

# Older sanitizers cannot cope with the address randomisation of newer kernels, hence setarch.
sanitize-%: .venv/installed
	$(BIN)/cmake -S . -B build/$@ -GNinja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
		-DMESH_SANITIZE=$(SANITIZERS) -DMESH_WERROR=ON >/dev/null
	$(BIN)/ninja -C build/$@ --quiet
	setarch -R build/$@/tests/cpp/core_tests

test-install: setup
	$(BIN)/pytest -q -m slow tests/test_install.py

test-torch: setup
	$(BIN)/python tests/torch_suite.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: .venv/installed
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

bench: setup
	$(BIN)/python benchmarks/run_all.py

clean:
	rm -rf build dist *.egg-info
