# Shortcuts over CMake, pytest and the linters. All that they build or install goes under build/.
#
#   make demo       run a small Llama with its loss; needs only a C compiler and CMake
#   make train      train that Llama on a text, in C, until it writes words
#   make test       install what the tests need, and run them all
#   make quick      the tests that are not marked slow
#   make extra      the tests that `make test` leaves out: published models, other libraries' exports, benchmark scripts
#   make sanitize   the quick tests again, under AddressSanitizer and UndefinedBehaviorSanitizer
#   make threads    the C tests of threads and of a program under load, under ThreadSanitizer
#   make fuzz       libFuzzer on the readers and the compiler; needs Clang
#   make faults     fail each allocation and file operation in turn, over many small models
#   make coverage   the share of the lines of src/ that the C tests and the quick tests run; needs GCC
#   make arm        cross-build for AArch64, and run the C tests and the tiny models under QEMU
#   make lint       clang-format, clang-tidy, ruff and mypy
#   make bench      time Tenon beside ONNX Runtime, OpenVINO and llama.cpp
#   make docs       write docs/operator-list.md from the lowering table
#
# ARGS goes to pytest or the benchmark, as in: make quick ARGS="--device cuda -k llama"

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_OPTIONS ?=
RELEASE ?= build/release
FUZZ ?= tensor checkpoint model
FUZZ_SECONDS ?= 1200
FAULT_SEEDS ?= 00*

TOOLS := $(CURDIR)/build/venv/bin
PYTEST := $(TOOLS)/python -m pytest -q --numprocesses $(JOBS) --dist worksteal
HARVESTED = $(filter-out %standard.py,$(wildcard tests/python/test_operators_*.py)) tests/python/test_attention.py
C_FILES = $(shell find include src python tests examples -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
export PYTHONPATH := $(CURDIR)/build/test/python
export TENON_COMMAND := $(CURDIR)/build/test/tenon
# Without cached bytecode, each process spends seconds compiling its imports: over ten for PyTorch.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX := $(CURDIR)/build/bytecode
# ONNX Runtime would report each session to its makers.
export ORT_DISABLE_TELEMETRY := 1
MAKEFLAGS += --no-print-directory

.PHONY: demo train test quick extra sanitize threads fuzz faults coverage arm lint bench docs models clean
.PHONY: test-build sanitize-build coverage-build test-compile sanitize-compile coverage-compile

demo:
	cmake -S . -B $(RELEASE)
	MAKEFLAGS=-s cmake --build $(RELEASE) --parallel $(JOBS) --target llama_loss tenon_command
	cd examples/llama_loss && ../../$(RELEASE)/examples/llama_loss

train:
	cmake -S . -B $(RELEASE)
	MAKEFLAGS=-s cmake --build $(RELEASE) --parallel $(JOBS) --target train_llama
	$(RELEASE)/examples/train_llama examples/llama_loss/model.onnx examples/train_llama.txt build/trained_llama.onnx

quick: SELECT := -m "not slow and not extra"
test: build/oldest-onnxruntime/ready
test quick: test-build models
	cd build/test && ctest --parallel $(JOBS) --output-on-failure
	$(PYTEST) tests/python $(SELECT) $(ARGS)

extra: test-build
	$(TOOLS)/uv pip install --quiet --system-certs --python $(TOOLS)/python --group extra
	$(TOOLS)/python -m pytest -q tests/python -m extra $(ARGS)

# Python itself is not built with the sanitizers, so their runtime is preloaded, with the C++ library
# whose exceptions it intercepts. Python also leaks by design. The command needs neither allowance.
sanitize: test-build sanitize-build models
	cd build/sanitize && ctest --parallel $(JOBS) --output-on-failure
	TENON_COMMAND=build/sanitize/tenon $(PYTEST) tests/python/test_command*.py tests/python/test_faults.py -m "not slow"
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH=$(CURDIR)/build/sanitize/python \
	$(PYTEST) tests/python --capture=sys -m "not slow and not extra" --ignore-glob "tests/python/test_command*.py" \
	    --ignore tests/python/test_faults.py $(ARGS)

# What a target learns is kept in build/fuzz/corpus for the next time. A finding is left in build/fuzz.
fuzz: build/seeds/ready
	cmake -S . -B build/fuzz -G Ninja -DCMAKE_MAKE_PROGRAM=$(TOOLS)/ninja --log-level=WARNING -DCMAKE_C_COMPILER=clang \
	    -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS=-O1 -DTENON_SANITIZE=address,undefined,fuzzer-no-link
	$(TOOLS)/ninja -C build/fuzz -j $(JOBS) --quiet $(FUZZ:%=fuzz_%)
	cd build/fuzz && for target in $(FUZZ); do mkdir -p corpus/$$target && \
	    tests/fuzz/fuzz_$$target -max_total_time=$(FUZZ_SECONDS) -max_len=16384 -timeout=60 -print_final_stats=1 \
	    -artifact_prefix=$$target- $(ARGS) corpus/$$target ../seeds/$$target || exit; done

faults: build/seeds/ready
	build/test/tests/faults/faults cpu build/seeds/model/$(FAULT_SEEDS) build/seeds/checkpoint/$(FAULT_SEEDS)

# The small models that the tests of operators run are seeds too.
build/seeds/ready: tests/fuzz/seeds.py tests/fuzz/harvest.py | test-build
	$(TOOLS)/python -m tests.fuzz.seeds $(@D)
	TENON_FUZZ_SEEDS=$(@D) $(PYTEST) -p tests.fuzz.harvest -m "not slow and not extra" $(HARVESTED)
	touch $@

# In a forked child, ThreadSanitizer would take the parent's other threads for leaks.
threads: build/venv/ready build/cmocka/ready
	cmake -S . -B build/threads -G Ninja -DCMAKE_MAKE_PROGRAM=$(TOOLS)/ninja --log-level=WARNING -DTENON_TESTS=ON \
	    -DCMAKE_PREFIX_PATH=$(CURDIR)/build/cmocka/usr -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS=-O1 \
	    -DTENON_SANITIZE=thread $(CMAKE_OPTIONS)
	$(TOOLS)/ninja -C build/threads -j $(JOBS) --quiet test_load test_threads
	cd build/threads && TSAN_OPTIONS=report_thread_leaks=0 ctest --output-on-failure --tests-regex '^test_(load|threads)$$'

# A failed test does not stop the count. The summary is by folder, and lines.txt lists each file's missed lines.
coverage: coverage-build models
	$(TOOLS)/uv pip install --quiet --system-certs --python $(TOOLS)/python --group coverage
	find build/coverage -name '*.gcda' -delete
	-cd build/coverage && ctest --parallel $(JOBS) --output-on-failure
	-PYTHONPATH=$(CURDIR)/build/coverage/python TENON_COMMAND=$(CURDIR)/build/coverage/tenon \
	$(PYTEST) tests/python -m "not slow and not extra" $(ARGS)
	$(TOOLS)/gcovr -j $(JOBS) --filter src/ --merge-lines --merge-mode-functions merge-use-line-min \
	    --gcov-suspicious-hits-threshold 0 --txt build/coverage/lines.txt --csv build/coverage/lines.csv build/coverage
	@awk -f tests/coverage_by_folder.awk build/coverage/lines.csv | sort

# The tests of the CPU's routines try each instruction set themselves, and the rest are told which to use.
ARM_CTEST := cd build/arm && TENON_TEST_EMULATED=1 ctest --parallel $(JOBS) --output-on-failure --no-tests=error
arm: build/cmocka-arm64/ready models
	cmake -S . -B build/arm -G Ninja -DCMAKE_MAKE_PROGRAM=$(TOOLS)/ninja --log-level=WARNING -DTENON_TESTS=ON \
	    -DCMAKE_TOOLCHAIN_FILE=cmake/aarch64.cmake -DCMAKE_FIND_ROOT_PATH=$(CURDIR)/build/cmocka-arm64 $(CMAKE_OPTIONS)
	$(TOOLS)/ninja -C build/arm -j $(JOBS) --quiet
	export TENON_ISA=neondot && $(ARM_CTEST) --exclude-regex cuda
	export TENON_ISA=portable && $(ARM_CTEST) --exclude-regex 'cuda|test_cpu'
	for isa in neondot neon portable; do for model in build/models/tiny/*/; do echo "verify $$model with $$isa"; \
	    TENON_ISA=$$isa qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/tenon verify $$model > build/arm/verify.txt || \
	    { cat build/arm/verify.txt; exit 1; }; done; done

# clang-tidy reads the build's compile commands and its generated files. It gets one file a process,
# since version 14 loses track of va_start in any file but the first.
lint: test-build
	$(TOOLS)/ruff format --check
	$(TOOLS)/ruff check
	$(TOOLS)/mypy
	@echo clang-format && clang-format --dry-run --Werror $(C_FILES)
	@echo clang-tidy && echo $(filter %.c,$(C_FILES)) | nice xargs -n 1 -P $(JOBS) clang-tidy --quiet -p build/test

# A peer that cannot be installed is reported as missing.
bench: test-build
	-$(TOOLS)/uv pip install --quiet --system-certs --python $(TOOLS)/python --group bench
	$(TOOLS)/python bench/compare.py $(ARGS)

docs: test-build
	sed -i '/^|/,$$d' docs/operator-list.md
	$(TENON_COMMAND) ops --markdown >> docs/operator-list.md

clean:
	rm -rf build

models: build/venv/ready
	$(TOOLS)/python -m tests.zoo
	$(TOOLS)/python -m tests.zoo.training

# Compiling needs none of the tests' packages, so under `make --jobs` it goes on while they are installed. It
# gives way to the export of the models, which is longer and cannot use a second core.
test-build sanitize-build coverage-build: %-build: build/venv/ready %-compile
sanitize-compile: FLAVOUR := -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS=-O1 -DCMAKE_C_FLAGS_DEBUG=-g1 \
    -DTENON_SANITIZE=address,undefined
coverage-compile: FLAVOUR := -DCMAKE_BUILD_TYPE=Coverage -DCMAKE_C_FLAGS="-O1 --coverage -fprofile-update=atomic"
test-compile sanitize-compile coverage-compile: %-compile: build/venv/tools build/cmocka/ready
	cmake -S . -B build/$* -G Ninja -DCMAKE_MAKE_PROGRAM=$(TOOLS)/ninja --log-level=WARNING \
	    -DTENON_TESTS=ON -DCMAKE_PREFIX_PATH=$(CURDIR)/build/cmocka/usr \
	    -DTENON_DOWNLOAD_ONNXRUNTIME=ON -DTENON_DOWNLOADS=$(CURDIR)/build \
	    -DTENON_PYTHON=ON -DPython_EXECUTABLE=$(TOOLS)/python $(FLAVOUR) $(CMAKE_OPTIONS)
	nice $(TOOLS)/ninja -C build/$* -j $(JOBS) --quiet

# uv installs PyTorch several times faster than pip.
build/venv/tools:
	$(PYTHON) -m venv build/venv
	$(TOOLS)/pip install --quiet uv ninja
	touch $@

build/venv/ready: pyproject.toml | build/venv/tools
	$(TOOLS)/uv pip install --quiet --system-certs --python $(TOOLS)/python --group dev
	touch $@

# The provider is tested in the oldest ONNX Runtime that it supports, as well as in the newest.
build/oldest-onnxruntime/ready: build/venv/ready
	$(TOOLS)/uv pip install --quiet --system-certs --python $(TOOLS)/python --target $(@D) --no-deps onnxruntime==1.24.1
	touch $@

build/cmocka/ready:
	tests/c/get_cmocka.sh $(@D)
	touch $@

build/cmocka-arm64/ready:
	tests/c/get_cmocka.sh $(@D) arm64
	touch $@
