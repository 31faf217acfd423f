# Everything is built as the calling user. Only the lab, and the packages that it installs, use sudo.

BINARY := $(or $(CARGO_TARGET_DIR),target)/debug/quorate
# sudo drops the environment, so the lab's settings are passed by name.
SETTINGS := FLAVOUR LAB_DIR LAB_KEEP LAB_BINARIES LAB_KUBERNETES_URL LAB_ETCD_URL
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo) env $(foreach name,$(SETTINGS),$(if $($(name)),$(name)='$($(name))'))

.PHONY: build demo unit test test-full fuzz bench bench-health lint
.NOTPARALLEL:

build:
	cargo build --locked

demo: build
	$(AS_ROOT) tests/lab/demo $(BINARY)

unit:
	cargo test --locked

test: unit build
	$(AS_ROOT) tests/lab/run $(BINARY) -v -m core

test-full: unit build
	$(AS_ROOT) tests/lab/run $(BINARY) -v

# Needs a nightly toolchain and cargo-fuzz.
FUZZ_SECONDS ?= 600
fuzz:
	mkdir -p fuzz/corpus/edit
	cp tests/fixtures/*.yaml fuzz/seeds/* fuzz/corpus/edit
	cargo +nightly fuzz run --sanitizer none --debug-assertions edit -- -max_total_time=$(FUZZ_SECONDS) -timeout=5

# Needs Debian's python3-ruamel.yaml.
bench:
	cargo build --locked --release
	/usr/bin/python3 tests/bench/editor.py $(subst /debug/,/release/,$(BINARY))

bench-health:
	cargo build --locked --release
	$(AS_ROOT) tests/bench/health $(subst /debug/,/release/,$(BINARY))

lint:
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --all-targets -- -D warnings
	git grep -lE '^#!.*\b(ba)?sh\b|^# shellcheck' -- .ci tests | xargs shellcheck -x
	ruff check --no-cache
	ruff format --no-cache --check
	mypy --cache-dir=/dev/null
