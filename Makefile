# Each target does all its own set-up. To use an environment you already have: make demo VENV=path

VENV ?= .venv
PYTHON ?= $(firstword $(foreach name,python3.12 python3.13 python3,$(shell $(name) -c 'import sys; print(sys.executable)' 2>/dev/null)))
# Installed only into an environment that has no PyTorch.
TORCH ?= torch==2.11.0

export PATH := $(abspath $(VENV))/bin:$(PATH)
python := $(VENV)/bin/python
cmake_dir := build/cmake
sources = $(shell find include csrc tests/cpp -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
step = @printf '\n==> %s\n' '$(1)'

.PHONY: demo test benchmark sanitize lint format build cpp-tests clean

demo: build
	$(call step,Training a small GPT)
	$(python) examples/train_gpt.py

test: cpp-tests needs-test
	$(call step,GoogleTest)
	$(cmake_dir)/tests/cpp/warpmax_tests --gtest_brief=1
	$(call step,pytest)
	$(python) -m pytest $(PYTEST_ARGS)

benchmark: build needs-benchmark
	$(call step,Benchmarking softmax)
	$(python) benchmarks/softmax.py $(BENCHMARK_ARGS)

sanitize: cpp-tests
	for tool in memcheck racecheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(cmake_dir)/tests/cpp/warpmax_tests --gtest_brief=1 || exit; \
	done

lint: cpp-tests needs-lint needs-benchmark
	$(call step,Linting)
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy
	clang-format --dry-run --Werror $(sources)
	printf '%s\n' $(filter %.cpp,$(sources)) | xargs -P $$(nproc) -n 1 clang-tidy --quiet -p $(cmake_dir)

format: needs-lint
	$(python) -m ruff check --fix-only
	$(python) -m ruff format
	clang-format -i $(sources)

build: needs-build
	@$(python) -c 'import importlib.util as u; exit(not u.find_spec("torch"))' || \
	  { printf '\n==> Installing PyTorch\n'; $(python) -m pip install '$(TORCH)'; }
	$(call step,Building warpmax)
	$(python) -m pip install --verbose --no-build-isolation --no-deps --editable .

cpp-tests: build
	$(call step,Building the C++ tests)
	cmake -B $(cmake_dir) -DWARPMAX_TESTS=ON
	cmake --build $(cmake_dir) --target warpmax_tests

needs-%: $(python)
	$(call step,Installing what $* needs)
	$(python) -m pip install --quiet --requirement requirements/$*.txt

$(python):
	$(call step,Creating $(VENV))
	$(PYTHON) -m venv $(VENV)

clean:
	rm -rf build python/warpmax/_C.*.so python/warpmax/_build_info.py
