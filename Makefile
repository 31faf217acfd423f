# Everything is built as the calling user. Only the lab, and the packages that it installs, use sudo.

BINARY := $(or $(CARGO_TARGET_DIR),target)/debug/quorate
LAB_UNIT_TESTS := $(abspath $(dir $(BINARY))unit-tests)
RELEASE = $(or $(CARGO_TARGET_DIR),target)/$(shell rustc -vV | sed -n 's/^host: //p')/release/quorate
# One for each core, up to four. Any more starve each other, and take longer in all.
LABS ?= $(or $(filter 1 2 3,$(shell nproc)),4)
# sudo drops the environment, so the lab's settings are passed by name.
SETTINGS := FLAVOUR LAB_DIR LAB_SLOT LAB_KEEP LAB_BINARIES LAB_RELEASE_BINARY LAB_UNIT_TESTS LAB_KUBERNETES_URL LAB_ETCD_URL CAMPAIGN_SEED BENCH_ROUNDS
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo) env $(foreach name,$(SETTINGS),$(if $($(name)),$(name)='$($(name))'))

.PHONY: build packages demo fetch unit unit-tests sim sim-recovery sim-rotation sim-planted book test test-lab test-packages test-full fuzz kills chaos model-check bench bench-backup bench-editor bench-health bench-restarts bench-rewrite lint lint-without-clippy
.NOTPARALLEL:

build:
	cargo build --locked

packages:
	packaging/build $(TARGET)

demo: build
	$(AS_ROOT) tests/lab/demo $(BINARY)

fetch:
	$(AS_ROOT) tests/lab/lab fetch 1.34.3
	$(AS_ROOT) tests/lab/lab fetch 1.20.3

unit:
	cargo test --locked

# The lab runs the ports' contracts from this file.
unit-tests:
	strip -o $(LAB_UNIT_TESTS) "$$(cargo test --locked --lib --no-run 2>&1 | sed -n 's/^ *Executable.*(\(.*\))$$/\1/p')"

# One seed, such as SEEDS=7, prints its log.
SEEDS ?= 0..20000
sim:
	SIM_SEEDS=$(SEEDS) cargo test --locked --lib --profile sim random_runs

RECOVERY_SEEDS ?= 0..3000
sim-recovery:
	RECOVERY_STRIDE=1 RECOVERY_SEEDS=$(RECOVERY_SEEDS) cargo test --locked --lib --profile sim etcd::kills

ROTATION_STRIDE ?= 200
sim-rotation:
	ROTATION_STRIDE=$(ROTATION_STRIDE) cargo test --locked --lib --profile sim keys::a_power_cut

sim-planted:
	python3 tests/simulator/plant_bugs.py

book:
	mdbook build

# The command-line tests build the binary.
test: unit unit-tests
	$(AS_ROOT) tests/lab/run --labs $(LABS) $(BINARY) -v -m core

test-lab: packages unit-tests
	$(AS_ROOT) tests/lab/run --labs $(LABS) $(RELEASE) -v -m 'not repeat'

test-packages: packages
	$(AS_ROOT) tests/packages/run

test-full: unit unit-tests test-packages
	tests/packages/from-git
	$(AS_ROOT) tests/lab/run --labs $(LABS) $(RELEASE) -v

# Needs a nightly toolchain and cargo-fuzz.
FUZZ_SECONDS ?= 600
fuzz:
	mkdir -p fuzz/corpus/edit
	cp tests/fixtures/*.yaml fuzz/seeds/* fuzz/corpus/edit
	cargo +nightly fuzz run --sanitizer none --debug-assertions edit -- -max_total_time=$(FUZZ_SECONDS) -timeout=5

# Every point, of which there are some hundreds.
kills: packages
	$(AS_ROOT) CAMPAIGN_ROUNDS=100000 tests/lab/run $(RELEASE) -vs tests/lab/test_kills.py

# For each of the two flavours.
CHAOS_ROUNDS ?= 25
chaos: packages
	$(AS_ROOT) CAMPAIGN_ROUNDS=$(CHAOS_ROUNDS) tests/lab/run $(RELEASE) -vs tests/lab/test_chaos.py

model-check:
	FAULTS_ON_3=3 FAULTS_ON_5=2 cargo test --locked --lib --config profile.dev.package.quorate.opt-level=1 agent::model_check

bench: bench-editor
	$(AS_ROOT) tests/bench/run $(RELEASE) 1.34.3 rollout unchanged idle
	$(AS_ROOT) tests/bench/run $(RELEASE) 1.20.3 rollout

bench-restarts: packages
	$(AS_ROOT) FLAVOUR=kubeadm tests/bench/run $(RELEASE) 1.34.3 restarts stall

bench-rewrite: packages
	$(AS_ROOT) FLAVOUR=kubeadm tests/bench/run $(RELEASE) 1.34.3 rewrite

bench-backup: packages
	$(AS_ROOT) MASTERS=1 tests/bench/run $(RELEASE) 1.34.3 backup

bench-editor: packages
	bash -c 'source packaging/apt.sh && apt_require python3-ruamel.yaml'
	/usr/bin/python3 tests/bench/editor.py $(RELEASE)

bench-health: packages
	$(AS_ROOT) tests/bench/run $(RELEASE) 1.34.3 health

lint: lint-without-clippy
	cargo clippy --locked --all-targets -- -D warnings

lint-without-clippy:
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo check --locked --manifest-path fuzz/Cargo.toml --no-default-features
	cargo deny --locked check licenses sources
	git grep -lE '^#!.*\b(ba)?sh\b|^# shellcheck' -- .ci packaging tests | xargs shellcheck -x
	ruff check --no-cache
	ruff format --no-cache --check
	mypy --cache-dir=/dev/null
	mdbook build
