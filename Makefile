PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
EXTENSION := python/weir/_native.abi3.so
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find crates -type f)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Only the tests' build has the switch that corrupts results on purpose.
FEATURES := $(if $(filter test%,$(MAKECMDGOALS)),fault-injection)

# The tools of .venv come first, so Rust tests and PyO3 see the same Python as pytest does.
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/$(VENV)

# Prints the requirements of the project itself (no argument) or of one of its extras.
requirements = $(BIN)/python -c 'import sys, tomllib; \
	project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	extra = project["optional-dependencies"].get("$(1)"); \
	print(*extra or project["dependencies"], sep="\n")'

.PHONY: build demo test test-full test-rust test-wgpu test-neon digests check-macos lint bench lock clean

build: $(EXTENSION)

demo: build
	$(BIN)/python examples/names.py $(ARGS)

test: build $(VENV)/test.installed $(VENV)/mlx-lm.installed test-rust
	$(BIN)/pytest -n auto -m "not slow" $(ARGS)

# Slow tests measure memory, on a GPU across the whole card, so they run one at a time.
test-full: test $(VENV)/examples.installed
	$(BIN)/pytest -m slow $(ARGS)

test-rust: $(VENV)/test.installed
	cargo test --release --locked --workspace
	if grep -qs avx512vl /proc/cpuinfo; then for simd in avx2 amx-model; do WEIR_SIMD=$$simd \
		cargo test --release --locked --workspace --test kernels -- matmul:: quantized:: || exit; done; fi
	if nvidia-smi -L >/dev/null 2>&1; then cargo test --release --locked --workspace --tests -- --ignored; fi

# A software adapter compiles slowly, so this takes a test or two of each kind of kernel.
WGPU_TESTS := test_wgpu or gpu and (extreme or too_large or out_of_range or test_same_bits \
	or test_attention and 1-1-2-2-2 and float32 or test_convolution and patches and float32 \
	or test_quantization and few_and_many and mxfp4)
test-wgpu: export WEIR_GPU := wgpu
test-wgpu: export WEIR_WGPU_LIMITS := default
test-wgpu: build $(VENV)/test.installed
	$(BIN)/python -c 'import weir.core as mx; print(mx.device_info(mx.gpu)["device_name"])'
	$(BIN)/pytest -n auto -m "not slow" -k "$(WGPU_TESTS)" $(ARGS)
	WEIR_WGPU_LIMITS=emulated-matrices $(BIN)/pytest -n auto -k gpu tests/test_wide_ranges.py

# The recorded digests on an emulated Arm processor. It needs qemu-user and gcc-aarch64-linux-gnu.
DIGESTS := --locked -p weir --no-default-features --test digests
test-neon: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
test-neon: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER := qemu-aarch64 -L /usr/aarch64-linux-gnu
test-neon:
	rustup target add aarch64-unknown-linux-gnu
	cargo test $(DIGESTS) --target aarch64-unknown-linux-gnu

# Records the digests again, after a change that is meant to move bits.
digests:
	WEIR_RECORD_DIGESTS=1 cargo test $(DIGESTS)

check-macos:
	rustup target add aarch64-apple-darwin
	cargo check --locked --workspace --target aarch64-apple-darwin

lint: $(VENV)/lint.installed
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: build $(VENV)/bench.installed
	$(BIN)/python benchmarks/promises.py --device $(or $(DEVICE),cpu)
	$(BIN)/python benchmarks/run.py --device $(or $(DEVICE),cpu) --libs weir,torch,torch.compile,jax
	$(BIN)/python benchmarks/run.py --device $(or $(DEVICE),cpu) --libs weir,weir.plain \
		gpt_train resnet_train gelu_softmax
	$(BIN)/python benchmarks/run.py --device $(or $(DEVICE),cpu) --suite models
	$(BIN)/python benchmarks/run.py --device $(or $(DEVICE),cpu) --suite loops
	$(BIN)/python benchmarks/lengths.py --device $(or $(DEVICE),cpu)
	$(BIN)/python benchmarks/level.py --device $(or $(DEVICE),cpu)
	$(BIN)/python benchmarks/sweep.py --device $(or $(DEVICE),cpu)
	$(BIN)/python benchmarks/budget.py --device $(or $(DEVICE),cpu)
	$(BIN)/python benchmarks/generate.py
	$(if $(filter gpu,$(DEVICE)),,CUDA_VISIBLE_DEVICES=) $(BIN)/weir run benchmarks/serve.py --device $(or $(DEVICE),cpu)

# Pins the newest versions of all that `make test` and `make lint` install.
lock: $(VENV)/base.installed
	$(PYTHON) -m venv --clear $(VENV)/lock
	{ echo maturin; $(call requirements); $(call requirements,test); $(call requirements,lint); } \
		| $(VENV)/lock/bin/pip install --quiet -r /dev/stdin
	$(VENV)/lock/bin/pip freeze > constraints.txt
	rm -rf $(VENV)/lock

clean:
	rm -rf $(VENV) target $(EXTENSION)

$(EXTENSION): $(VENV)/base.installed $(VENV)/features-$(FEATURES).chosen $(RUST_SOURCES)
	$(BIN)/maturin develop --release $(addprefix --features ,$(FEATURES))
	touch $@

$(VENV)/features-$(FEATURES).chosen: | $(VENV)/base.installed
	rm -f $(VENV)/features-*.chosen
	touch $@

$(VENV)/base.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(call requirements) | $(PIP) maturin -r /dev/stdin
	touch $@

# Tests compile mlx-lm's Metal kernels, which takes none of its requirements.
$(VENV)/mlx-lm.installed: $(VENV)/base.installed
	$(call requirements,bench) | grep ^mlx-lm | $(PIP) --no-deps -r /dev/stdin
	touch $@

$(VENV)/%.installed: $(VENV)/base.installed
	$(call requirements,$*) | $(PIP) -r /dev/stdin
	touch $@
