# `make help` lists the targets. Everything is written under $(BUILD).

BUILD  ?= build
CFLAGS ?= -O2 -g
ARCH   := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine 2>/dev/null || uname -m)))

MAKEFLAGS += --no-builtin-rules --no-print-directory $(if $(V),,--silent)
ifeq ($(MAKELEVEL)$(filter clean,$(MAKECMDGOALS)),0)
MAKEFLAGS += --jobs=$(shell nproc)
endif

PROGRAMS := $(BUILD)/moed $(BUILD)/moed-load
LIBRARY  := $(BUILD)/libmoed.so
SONAME   := libmoed.so.0

all: $(PROGRAMS) $(LIBRARY) ## Build moed, moed-load and libmoed.so; installs nothing

run: all ## Serve the demo, or MODEL=... with ARGS=...
	exec $(BUILD)/moed serve $(MODEL) $(ARGS)

help: ## List the targets; V=1 shows their commands
	awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-15s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

clean: ## Remove all that was built
	rm -rf $(BUILD)

# Packages ----------------------------------------------------------------------------------------

# The goals that only build, install or uninstall just name the packages that are missing. Any
# other goal installs them, where apt-get is there to do so.
REQUIRE := config/make/require $(if $(filter-out all install uninstall $(BUILD)/%,$(MAKECMDGOALS)),--install)
PACKAGES := $(if $(shell command -v $(firstword $(CC))),,gcc libc6-dev) \
            $(if $(findstring clang,$(CC)),libomp-dev) \
            pkg-config libmicrohttpd-dev libgnutls28-dev libjansson-dev libhwloc-dev \
            libcurl4-openssl-dev
export UNPACKED := $(abspath $(BUILD))/unpacked
export PATH := $(PATH):$(UNPACKED)/usr/bin:$(UNPACKED)/usr/sbin

packages:
	$(REQUIRE) $(PACKAGES)

test-packages: packages
	$(REQUIRE) libcmocka-dev curl openssl

# Python's tools share one environment, and each target that uses it asks for its own packages.
VENV ?= $(BUILD)/venv
PIP_INSTALL = $(VENV)/bin/uv pip install --quiet --python $(VENV)

$(VENV)/bin/uv:
	$(REQUIRE) python3-venv
	echo "  venv   $(VENV)"
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv

# Compiling ---------------------------------------------------------------------------------------

KERNELS_x86_64  := experts/kernels/x86
KERNELS_aarch64 := experts/kernels/arm
ENGINE_DIRS  := base wire router experts/formats experts/kernels $(KERNELS_$(ARCH)) \
                $(addprefix experts/,storage checkpoint threads run load api)
PROGRAM_DIRS := experts/timing config $(addprefix server/,work body http routes commands)
DIRS := $(ENGINE_DIRS) $(PROGRAM_DIRS)

sources = $(wildcard $(1:%=%/*.c))
objects = $(1:%.c=$(BUILD)/%.o)

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2
# -ffp-contract=off stops the compiler from fusing a multiply and an add in some copies of an
# inlined loop but not in others, which would make a token's result depend on its batch.
# The programs and the shared library are linked from the same position-independent objects.
MOED_CFLAGS := -std=c11 -D_GNU_SOURCE -I. -fopenmp -ffp-contract=off -fno-math-errno \
               -fno-trapping-math -fPIC -fno-semantic-interposition $(WARNINGS)
ENGINE_LIBS = -fopenmp $(shell pkg-config --libs jansson hwloc) -lm
HTTP_LIBS   = $(shell pkg-config --libs libmicrohttpd gnutls)
CURL_LIBS   = $(shell pkg-config --libs libcurl)

# A kernel's file names its instruction set in a line /* CFLAGS: ... */. No other file gets those
# flags, so one binary runs on every CPU.
# A target that needs another project's headers sets INCLUDES for itself.
flags_for = $(MOED_CFLAGS) $(shell sed -n 's|^/\* CFLAGS: \(.*\) \*/|\1|p' $1) $(INCLUDES) $(CPPFLAGS)

# This file changes when the compiler or a flag does, and every object depends on it.
SETTINGS = $(CC) $(MOED_CFLAGS) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS)
$(BUILD)/settings: packages
	mkdir -p $(@D)
	now=$$($(CC) --version; echo '$(SETTINGS)'); echo "$$now" | cmp -s - $@ || echo "$$now" >$@

$(BUILD)/%.o: %.c $(BUILD)/settings
	echo "  cc     $<"
	mkdir -p $(@D)
	$(CC) $(call flags_for,$<) $(CFLAGS) -MMD -MP -c $< -o $@

# Files that EMBED puts into an object. The compiler's list of dependencies leaves them out.
$(BUILD)/experts/kernels/%.o: private override CFLAGS += $(KERNEL_CFLAGS)

$(BUILD)/server/commands/shards_haproxy.o: config/deploy/haproxy.cfg
$(BUILD)/experts/checkpoint/presets.o: $(wildcard experts/checkpoint/presets/*.json)
$(BUILD)/server/routes/openapi.o: server/openapi.json
$(BUILD)/server/routes/dashboard.o: $(wildcard server/dashboard/*)

$(BUILD)/%.a:
	mkdir -p $(@D)
	rm -f $@
	$(AR) rcs $@ $^

# $(call link,LIBRARIES) links a program, with those libraries besides the usual ones.
define link
	echo "  link   $@"
	$(CC) $(CFLAGS) -Wl,--as-needed $(LDFLAGS) $^ $(HTTP_LIBS) $1 $(ENGINE_LIBS) -o $@
endef

# libmoed.a is the engine and the folders below it, without the logger and the HTTP client.
# programs.a is the rest of what the programs share.
SOURCES  := $(call sources,$(DIRS))
ENGINE   := $(filter-out base/log.c base/spool.c wire/client.c,$(call sources,$(ENGINE_DIRS)))
ARCHIVES := $(BUILD)/programs.a $(BUILD)/libmoed.a

$(BUILD)/libmoed.a: $(call objects,$(ENGINE))
$(BUILD)/programs.a: $(call objects,$(filter-out $(ENGINE),$(SOURCES)))

# The shared library takes from libmoed.a only the objects that experts/api/ needs.
# OpenMP's idle threads outlive a call, so dlclose must not unmap the code that they wait in.
$(BUILD)/$(SONAME): config/make/exports.map $(call objects,$(call sources,experts/api)) $(BUILD)/libmoed.a
	echo "  link   $@"
	$(CC) $(CFLAGS) -shared -Wl,--as-needed,-z,nodelete,-soname,$(SONAME) $(LDFLAGS) \
	    -Wl,--version-script=$< $(filter-out $<,$^) $(ENGINE_LIBS) -o $@

$(LIBRARY): $(BUILD)/$(SONAME)
	ln -sf $(SONAME) $@

$(BUILD)/moed: $(BUILD)/server/main.o $(ARCHIVES)
	$(call link)

$(BUILD)/moed-load: $(call objects,$(call sources,load)) $(ARCHIVES)
	$(call link,$(CURL_LIBS))

# Testing -----------------------------------------------------------------------------------------

TESTS   := $(patsubst tests/test_%.c,%,$(wildcard tests/test_*.c))
SUPPORT := $(call sources,tests/support)
TEST_PROGRAMS := $(TESTS:%=$(BUILD)/tests/test_%)

$(call objects,$(SUPPORT)) $(TEST_PROGRAMS:=.o): | test-packages
$(BUILD)/tests/support.a: $(call objects,$(SUPPORT))

$(TEST_PROGRAMS): %: %.o $(BUILD)/tests/support.a $(ARCHIVES)
	$(call link,-lcmocka $(CURL_LIBS))

test: $(PROGRAMS) $(TEST_PROGRAMS) ## Run the tests, or only TESTS="router layer"
	MOED=$(BUILD)/moed MOED_LOAD=$(BUILD)/moed-load tests/run $(TEST_PROGRAMS)

# -O2 is forced because unoptimized kernels keep their sums in memory, where the sanitizer would
# check every access to them, and the tests would take many times as long. In the kernels,
# the checks of scopes and of each pointer are left out, as they make compiling five times as slow.
sanitize: test-packages ## Run the tests under AddressSanitizer and UBSan
	$(MAKE) test BUILD=$(BUILD)/sanitize \
	    CFLAGS="$(CFLAGS) -O2 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
	    KERNEL_CFLAGS="-fno-sanitize-address-use-after-scope \
	        -fno-sanitize=pointer-overflow,alignment,null,object-size,nonnull-attribute"

test-monitoring: $(PROGRAMS) $(VENV)/bin/uv ## Test the dashboard, /metrics and moed-load's traffic
	$(REQUIRE) chromium prometheus
	$(PIP_INSTALL) pytest numpy safetensors playwright
	MOED=$(BUILD)/moed MOED_LOAD=$(BUILD)/moed-load $(VENV)/bin/pytest --quiet tests/monitoring

# These tests need only the engine, so the HTTP libraries are not needed for Arm.
ARM_TESTS := team kernels layer router $(filter library_%,$(TESTS)) storage fixtures topology

test-arm: ## Run the engine's tests for 64-bit Arm, under QEMU
	$(REQUIRE) gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user libcmocka-dev:arm64 \
	    libjansson-dev:arm64 libhwloc-dev:arm64 libgomp1:arm64
	EMULATOR=qemu-aarch64 $(MAKE) test TESTS="$(ARM_TESTS)" BUILD=$(BUILD)/arm \
	    CC=aarch64-linux-gnu-gcc PROGRAMS= ARCHIVES=$(BUILD)/arm/libmoed.a HTTP_LIBS= CURL_LIBS= \
	    ENGINE_LIBS="-fopenmp -ljansson -lhwloc -lm" SUPPORT="$(filter-out tests/support/daemon%,$(SUPPORT))"

include config/make/lint.mk config/make/stress.mk config/deploy/deploy.mk bench/bench.mk python/python.mk

.PHONY: all run help clean packages test-packages test sanitize test-monitoring test-arm
.DELETE_ON_ERROR:
-include $(wildcard $(foreach dir,$(DIRS) server load tests tests/support,$(BUILD)/$(dir)/*.d))
-include llama/llama.mk
