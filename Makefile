# Run as root on Debian 12 or Ubuntu 24.04 with Rust. Every target installs what else it needs,
# keeps it under target/, and can be interrupted and run again. docs/testing.md has the details.

CARGO ?= cargo
# Builds where the scripts look for the programs, whatever cargo's own configuration says. Always
# for the whole workspace, so that every program shares one build of the dependencies.
RELEASE = MAKEFLAGS= RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/scripts/rustc-wrapper cargo build --release --locked \
	--target-dir target --workspace --exclude coppice-tests
PROGRAMS = coppiced coppice envd
CLUSTER_PROGRAMS = coppice-cluster coppice-gateway coppice-node coppice-scheduler coppice-snapshotd
VENV = echo "==> Installing $<" && python3 -m venv --clear $(@D) && \
	$(@D)/bin/pip install --quiet --no-deps --requirement $< && touch $@
TESTING = CARGO=$(CARGO) COPPICE_ASSETS=$(CURDIR)/target/test-assets

MAKEFLAGS += --no-print-directory
.SILENT:
.PHONY: bench-rig bench-images bench-scale
.PHONY: cluster cluster-down test-compose test-faults test-soak
.PHONY: package test-install help demo serve bench build build-cluster programs assets kernel initramfs packages \
	test-packages test-assets lint test test-unit test-qemu test-cluster test-firecracker test-e2b test-python

help:
	sed -n 's/^\([a-z0-9-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-17s %s\n", $$1, $$2 }'

demo: build ## fork a running sandbox into 16 rollouts
	$(RELEASE) --bin coppice-demo
	scripts/with-coppiced coppice-demo

serve: build ## run coppiced in the foreground; ARGS are its flags
	exec target/release/coppiced $(ARGS)

cluster: kernel ## start a cluster on this machine, with docker compose
	$(MAKE) build-cluster
	deploy/compose/cluster up

cluster-down: ## stop it; ARGS=--volumes also deletes its data
	deploy/compose/cluster down $(ARGS)

test-compose: build-cluster ## run the demo against a throwaway compose cluster
	$(RELEASE) --bin coppice-demo
	deploy/compose/cluster test

bench: build target/bench-python/installed ## measure Coppice beside its references; ARGS are coppice-bench's flags
	scripts/packages bench
	$(RELEASE) --bin coppice-bench
	target/release/coppice-bench --e2b-python target/bench-python/bin/python $(ARGS)

bench-rig: build test-assets ## the same on Firecracker and ublk, in the rig
	$(RELEASE) --bin coppice-bench
	COPPICE_ASSETS=$(CURDIR)/target/test-assets target/release/coppice-bench --rig --output target/bench-rig.json $(ARGS)

bench-images: build ## time image pulls and cold starts
	scripts/assets/registry
	cargo build --locked --target-dir target --workspace --example images
	COPPICE_ASSETS=target/assets COPPICE_HYPERVISOR=$${COPPICE_HYPERVISOR:-auto} target/debug/examples/images

bench-scale: build-cluster ## creates a second through a real control plane; ARGS are coppice-scale's flags
	scripts/assets/servers
	$(RELEASE) --bin coppice-scale
	target/release/coppice-scale $(ARGS)

build: packages ## coppiced and coppice in target/release, and all that they boot
	$(MAKE) -j2 programs assets $(MEANWHILE)
	scripts/assets/initramfs target/release/envd

build-cluster: ## those, and the cluster's programs
	scripts/packages cluster
	$(MAKE) build PROGRAMS="$(PROGRAMS) $(CLUSTER_PROGRAMS)"

package: kernel ## a release archive with its installer, in target/package
	$(MAKE) build-cluster
	$(RELEASE) --bin coppice-demo
	scripts/package

programs: packages
	$(RELEASE) $(PROGRAMS:%=--bin %)

assets: target/assets/vmlinux target/assets/base.tar target/assets/firecracker ## kernel, base image and Firecracker

kernel: target/kernel/tuned ## build the tuned guest kernel; every later build uses it in place of Debian's
	$(MAKE) build

target/kernel/tuned: scripts/assets/kernel.config
	scripts/packages kernel
	scripts/assets/tuned-kernel $(@D)

initramfs: target/assets/vmlinux ## only envd, and the initramfs that holds it
	$(RELEASE) --bin envd
	scripts/assets/initramfs target/release/envd

target/kernel/version: | packages
	scripts/assets/kernel cloud-amd64 $(@D)

target/assets/vmlinux: target/kernel/version
	scripts/assets/vmlinux

target/assets/base.tar: scripts/assets/base | packages
	scripts/assets/base

target/assets/firecracker: | packages
	scripts/assets/firecracker

packages:
	scripts/packages run

test: test-packages ## all of the below, with little run twice
	$(MAKE) build-cluster MEANWHILE="test-assets target/tools/installed"
	$(TESTING) scripts/test all
	echo "==> All tests passed"

lint: target/tools/installed ## rustfmt, clippy, ruff, mypy and shellcheck
	CARGO=$(CARGO) scripts/lint

test-unit: build test-assets ## each crate's own tests
	$(TESTING) scripts/test unit

test-qemu: build test-assets ## end-to-end tests on QEMU and FUSE; ARGS filter them
	$(TESTING) scripts/test qemu $(ARGS)

test-cluster: build-cluster test-assets ## a real cluster's own tests, and the end-to-end and E2B tests through one
	$(TESTING) scripts/test cluster $(ARGS)

test-faults: build-cluster test-assets ## a random workload under faults; TEST_SEED, TEST_OPERATIONS and TEST_FAULTS choose it
	$(TESTING) scripts/test faults

test-soak: build-cluster test-assets ## no service grows over TEST_LIFECYCLES sandboxes; not part of `make test`
	$(TESTING) scripts/test soak

test-firecracker: build test-assets ## end-to-end tests on Firecracker, jailer, KVM and ublk
	$(TESTING) scripts/test firecracker $(ARGS)

test-e2b: build test-assets ## the published E2B SDKs and CLI against real VMs
	$(TESTING) scripts/test e2b $(ARGS)

test-python: build test-assets ## the Python client and its examples
	$(TESTING) scripts/test python $(ARGS)

test-install: build-cluster test-packages ## install a release archive into a directory, and run the demo from it
	$(RELEASE) --bin coppice-demo
	deploy/install/test

test-packages:
	scripts/packages test

test-assets: test-packages assets target/rig-kernel/version
	scripts/assets/for-tests
	scripts/assets/registry
	scripts/assets/servers

# The cloud kernel lacks 9p, through which the rig sees the host's files.
target/rig-kernel/version: | test-packages
	scripts/assets/kernel amd64 $(@D)

target/tools/installed: scripts/lint-requirements.txt | test-packages
	$(VENV)

target/bench-python/installed: tests/e2b/requirements-2.68.txt | packages
	$(VENV)
