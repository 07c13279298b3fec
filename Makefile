PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu')

# Otherwise each of the many processes that the tests start would compile mesh's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-cpp test-mutations test-install test-torch test-compat test-gpu \
	test-arm test-benchmarks test-elastic test-jobs test-newest test-programs test-ray test-rl test-slurm \
	test-ucx test-weights wheels soak scaling fuzz lint format bench bench-gpu clean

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
	$(BIN)/pytest -q -n 2 --dist loadfile

# The engine without torch, under the sanitizers.
test-cpp: sanitize-address sanitize-thread

sanitize-address: SANITIZERS = address,undefined
sanitize-thread: SANITIZERS = thread

# Older sanitizers cannot cope with the address randomisation of newer kernels, hence setarch.
sanitize-%: .venv/installed
	$(BIN)/cmake -S . -B build/$@ -GNinja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
		-DMESH_SANITIZE=$(SANITIZERS) -DMESH_WERROR=ON >/dev/null
	$(BIN)/cmake --build build/$@ -- --quiet
	setarch -R build/$@/tests/cpp/core_tests

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv/installed
	$(BIN)/cmake -S . -B build/arm -GNinja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja -DMESH_TESTS=ON \
		-DMESH_WERROR=ON -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ >/dev/null
	$(BIN)/cmake --build build/arm -- --quiet
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/tests/cpp/core_tests

# Checks that the C++ tests catch faults, by making some.
test-mutations:
	$(PYTHON) tests/cpp/mutate.py

# Needs micromamba, which provides each Python and a compiler for glibc 2.28.
WHEEL_PYTHONS ?= 3.10 3.11 3.12 3.13 3.14
WHEEL_TORCHES ?= 2.11.0 2.12.0 2.12.1 2.13.0 2.14.0 2.14.1
wheels:
	$(PYTHON) tools/wheels.py --python $(WHEEL_PYTHONS) --torch $(WHEEL_TORCHES)

test-install: setup
	$(BIN)/pytest -q -m slow tests/test_install.py

# The tests between pretended hosts, over the real UCX library.
test-ucx: setup
	MESH_TRANSPORT=ucx UCX_TLS=tcp UCX_NET_DEVICES=lo $(BIN)/pytest -q -n 2 --dist loadfile -k host

# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: setup
	$(BIN)/pytest -q -rs -m slow tests/launch/test_slurm.py tests/job/test_slurm_job.py

# The tests of actors once more, with their processes on pretended hosts.
test-jobs: setup
	$(BIN)/pytest -q -n 2 --dist loadfile tests/actor --actors-on-job

# Needs root and iproute2. tests/support/ray_cluster.py says why the version is fixed.
test-ray: setup
	$(BIN)/pip install --quiet ray==2.61.0
	$(BIN)/pytest -q -rs -m slow tests/job/test_ray_job.py

test-programs: setup
	$(BIN)/pip install --quiet transformers==5.27.1 accelerate
	$(BIN)/pytest -q -n 2 -m programs

test-elastic: setup
	$(BIN)/pip install --quiet transformers==5.27.1
	$(BIN)/pytest -q -rs -m slow tests/elastic

test-weights: setup
	$(BIN)/pytest -q -n 2 -m slow tests/weights

test-rl: setup
	$(BIN)/pip install --quiet transformers==5.27.1
	$(BIN)/pytest -q -m slow tests/test_examples.py

test-benchmarks: setup
	$(BIN)/pytest -q -m slow tests/test_benchmarks.py

test-torch: setup
	$(BIN)/python tests/torch_suite.py

# The oldest and the newest torch that mesh supports, in their CUDA builds.
.venv-compat/installed: TORCH = 2.11.0
.venv-newest/installed: TORCH = 2.14.1
.venv-%/installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	grep -v -e '^torch==' -e '^nvidia-' requirements-dev.txt > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet torch==$(TORCH) -r $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --no-build-isolation --no-deps -e .
	touch $@

test-compat: .venv-compat/installed
	.venv-compat/bin/pytest -q -n 2 --dist loadfile

test-newest: .venv-newest/installed
	.venv-newest/bin/pytest -q -n 2 --dist loadfile tests/elastic tests/integrations \
		tests/runtime/test_backend.py

# These two use the Python and the packages that are installed, and need no network.
GPU_REPORT ?= build/gpu-report.txt
test-gpu:
	PYTHONPATH=$(CURDIR) MESH_TEST_GPU=real $(PYTHON) tests/gpu/run_on_card.py --report $(GPU_REPORT)

bench-gpu:
	PYTHONPATH=$(CURDIR) $(PYTHON) benchmarks/gpu.py

soak: setup
	cd tests && $(BIN)/python soak.py $(SOAK)

# Counts each rank's messages and connections, with the engine alone on so many pretended hosts.
HOSTS ?= 8 32 64 512
scaling: .venv/installed
	$(BIN)/cmake -S . -B build/scaling -GNinja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
		-DMESH_SCALING=ON >/dev/null
	$(BIN)/cmake --build build/scaling --target count_scaling -- --quiet
	build/scaling/count_scaling $(HOSTS)

FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 300
fuzz: .venv/installed
	CXX=$(FUZZ_CXX) $(BIN)/cmake -S . -B build/fuzz -GNinja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
		-DMESH_SANITIZE=address,undefined,fuzzer-no-link >/dev/null
	$(BIN)/cmake --build build/fuzz -- --quiet
	cd build/fuzz && for name in frames handshake; do mkdir -p $$name && \
		setarch -R ./$${name}_fuzzer -max_total_time=$(FUZZ_SECONDS) -max_len=600 -len_control=0 \
		-timeout=10 -malloc_limit_mb=2000000000 -close_fd_mask=2 $$name || exit; done

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: .venv/installed
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

bench: setup
	$(BIN)/pip install --quiet --no-deps --prefix build/mpich mpich==5.0.2
	$(BIN)/pip install --quiet --no-deps --prefix build/intelmpi impi-rt==2021.19.3
	$(BIN)/pip install --quiet transformers==5.27.1 torchmonarch==0.7.0 ray==2.61.0 torchft==0.2.0 \
		opentelemetry-sdk==1.39.0  # torchft fails to import beside the newest.
	$(BIN)/python benchmarks/run_all.py

clean:
	rm -rf build dist *.egg-info
