# Each target does all its own set-up. To use an environment you already have: make demo VENV=path

VENV ?= .venv
PYTHON ?= $(firstword $(foreach name,python3.12 python3.13 python3,$(shell $(name) -c 'import sys; print(sys.executable)' 2>/dev/null)))
# Installed only into an environment that has no PyTorch.
TORCH ?= torch==2.11.0

export PATH := $(abspath $(VENV))/bin:$(PATH)
python := $(VENV)/bin/python
cmake_dir := build/cmake
newest := $(abspath build/newest-transformers)
sources = $(shell find include csrc tests/cpp examples -name '*.c' -o -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
jobs = $$($(python) -m build_backend.jobs)
sanitizer := compute-sanitizer --error-exitcode 1
step = @printf '\n==> %s\n' '$(1)'

.PHONY: demo test test-install test-transformers benchmark sanitize sanitize-host reliability
.PHONY: sweep lint format newest-transformers
.PHONY: pytorch build instrumented cpp-tests c-example compile-sm80 clean

# Without a GPU it runs on the CPU, so it builds no CUDA kernels.
demo: $(python)
	$(MAKE) build CMAKE_ARGS="$$($(python) -m build_backend.gpu) $(CMAKE_ARGS)"
	$(call step,Training a small GPT)
	$(python) examples/train_gpt.py

test: cpp-tests c-example needs-test
	$(call step,GoogleTest)
	$(cmake_dir)/tests/cpp/warpmax_tests --gtest_brief=1
	$(call step,pytest)
	$(python) -m pytest $(PYTEST_ARGS)

test-transformers: build needs-test newest-transformers
	$(call step,pytest on the newest transformers)
	PYTHONPATH=$(newest) $(python) -m pytest tests/huggingface/test_transformers*.py $(PYTEST_ARGS)

sweep: build needs-test newest-transformers
	$(call step,Every model type of the oldest transformers)
	$(python) tests/huggingface/sweep_transformers.py
	$(call step,Every model type of the newest transformers)
	PYTHONPATH=$(newest) $(python) tests/huggingface/sweep_transformers.py

# In a folder of its own, as the environment has the oldest.
newest-transformers: $(python)
	$(call step,Installing the newest transformers)
	$(python) -m pip install --quiet --upgrade --target $(newest) \
	  --requirement requirements/newest-transformers.txt

# Real installs of the last commit into new environments; see docs/install.md.
test-install: pytorch needs-test
	$(python) -m pytest tests/install $(PYTEST_ARGS)

benchmark: build needs-benchmark
	$(call step,Benchmarking softmax)
	$(python) -m benchmarks.softmax $(BENCHMARK_ARGS)
	$(python) -m benchmarks.softmax.off_grid $(BENCHMARK_ARGS)
	$(call step,Benchmarking the loss)
	$(python) -m benchmarks.loss $(BENCHMARK_ARGS)
	$(call step,Benchmarking attention)
	$(python) -m benchmarks.attention forward $(BENCHMARK_ARGS)
	$(python) -m benchmarks.attention backward $(BENCHMARK_ARGS)
	$(python) -m benchmarks.attention.models $(BENCHMARK_ARGS)
	$(python) -m benchmarks.attention.random_shapes $(BENCHMARK_ARGS)
	$(python) -m benchmarks.attention.masks $(BENCHMARK_ARGS)
	$(python) -m benchmarks.attention.split_sequence $(BENCHMARK_ARGS)
	$(python) -m benchmarks.attention.derivatives $(BENCHMARK_ARGS)
	$(call step,Benchmarking caches and generation)
	$(python) -m benchmarks.attention.cache $(BENCHMARK_ARGS)
	$(python) -m benchmarks.generation $(BENCHMARK_ARGS)
	$(call step,Benchmarking training steps)
	$(python) -m benchmarks.training $(BENCHMARK_ARGS)
	$(call step,Benchmarking the switch)
	$(python) -m benchmarks.switch $(BENCHMARK_ARGS)
	$(python) -m benchmarks.switch.models $(BENCHMARK_ARGS)

sanitize: cpp-tests
	$(sanitizer) --tool memcheck $(cmake_dir)/tests/cpp/warpmax_tests --gtest_brief=1
	$(sanitizer) --tool racecheck $(cmake_dir)/tests/cpp/warpmax_tests --gtest_brief=1 --gtest_filter='-*CAttention*'

sanitize-host: build needs-test
	$(call step,AddressSanitizer and UBSan)
	tests/reliability/sanitize_host.sh

# A copy of the package whose kernels pause at random, so that the ordinary build stays in place.
instrumented: build
	$(call step,Building warpmax with random delays)
	mkdir -p build/instrumented/python
	tar --create --directory python --exclude '_C.*' --exclude _build_info.py . | \
	  tar --extract --directory build/instrumented/python
	cmake -G Ninja -B build/instrumented/cmake -DWARPMAX_INSTRUMENTED=ON \
	  -DPython_EXECUTABLE=$(abspath $(python)) \
	  -DWARPMAX_PACKAGE_DIR=$(abspath build/instrumented/python/warpmax)
	cmake --build build/instrumented/cmake --target _C -j $(jobs)

reliability: instrumented needs-test
	$(call step,Checking reliability on the GPU)
	$(python) tests/reliability/run.py $(RELIABILITY_ARGS)

lint: cpp-tests needs-lint needs-benchmark
	$(call step,Linting)
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy
	clang-format --dry-run --Werror $(sources)
	run-clang-tidy -quiet -p $(cmake_dir) '/(csrc|tests/cpp)/.*\.(cpp|cxx)$$'

format: needs-lint
	$(python) -m ruff check --fix-only
	$(python) -m ruff format
	clang-format -i $(sources)

# Before the tests' packages, which would bring the newest.
pytorch: $(python)
	@$(python) -c 'import importlib.util as u; exit(not u.find_spec("torch"))' || \
	  { printf '\n==> Installing PyTorch\n'; $(python) -m pip install '$(TORCH)'; }

build: needs-build pytorch
	@nvcc=$$($(python) -m build_backend.nvcc) && if [ -n "$$nvcc" ]; then \
	  printf '\n==> Installing nvcc\n'; $(python) -m pip install "$$nvcc"; fi
	$(call step,Building warpmax)
	$(python) -m pip install --verbose --no-build-isolation --no-deps --editable .

cpp-tests: build
	$(call step,Building the C++ tests)
	cmake -B $(cmake_dir) -DWARPMAX_TESTS=ON
	cmake --build $(cmake_dir) --target warpmax_tests -j $(jobs)

# Against an installed libwarpmax, as a user builds it. It exits with 77 where there is no GPU.
c-example: cpp-tests
	@if [ -d $(cmake_dir)/csrc/c_api ]; then \
	  printf '\n==> The C example\n' && \
	  cmake --install $(cmake_dir) --prefix build/install && \
	  cmake -G Ninja -S examples/c -B build/c-example -DCMAKE_PREFIX_PATH=$(abspath build/install) \
	    -C $(cmake_dir)/toolkit.cmake && \
	  cmake --build build/c-example && \
	  { build/c-example/attention || { [ $$? = 77 ] && echo 'SKIPPED: built, and not run'; }; }; \
	fi

# The tuned bf16 kernels for compute capability 8.0, with no Python and no linking.
compile-sm80: needs-build
	$(call step,Compiling for compute capability 8.0)
	TORCH_CUDA_ARCH_LIST=8.0 cmake -G Ninja -B build/sm80 -DWARPMAX_PYTHON=OFF -DWARPMAX_STRICT=ON
	ninja -C build/sm80 -j $(jobs) $$(ninja -C build/sm80 -t targets all | \
	  grep -oE '^[^:]*_nv_bfloat16\.cu\.o')

# Naming the installed PyTorch keeps torchvision from replacing it with the newest.
needs-%: $(python)
	$(call step,Installing what $* needs)
	$(python) -m pip install --quiet --requirement requirements/$*.txt \
	  $$($(python) -m pip list --format=freeze | grep '^torch==')

$(python):
	$(call step,Creating $(VENV))
	$(PYTHON) -m venv $(VENV)

clean:
	rm -rf build python/warpmax/_C.*.so python/warpmax/_build_info.py
