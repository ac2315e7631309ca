# Formatting and static checks. Their settings are .clang-format, .clang-tidy, ruff.toml and mypy.ini.

find = $(sort $(shell find $(wildcard base wire router experts config server load llama bench python tests) \
                           -name '$1' -not -path '*/build/*' -not -path '*/.*'))
C_FILES      := $(call find,*.[ch])
PYTHON_FILES := $(call find,*.py)
TYPED_FILES  := $(foreach file,$(PYTHON_FILES),$(if $(findstring tests/,$(file)),,$(file)))
SCRIPTS      := .ci/run tests/run config/make/require $(wildcard config/make/check-*) $(call find,*.sh)

# Each version of clang-format lays code out a little differently, so a fixed one comes from PyPI.
CLANG_FORMAT := $(VENV)/bin/clang-format

lint-tools: test-packages $(VENV)/bin/uv
	$(REQUIRE) clang clang-tidy libomp-dev shellcheck $(CROSS_$(ARCH))
	$(PIP_INSTALL) clang-format==14.0.6 'ruff==0.17.*' 'mypy==2.5.*' numpy

format: lint-tools ## Format the C and the Python
	$(CLANG_FORMAT) -i $(C_FILES)
	$(VENV)/bin/ruff format --quiet

lint: lint-format lint-includes lint-calls lint-tags lint-scripts lint-python lint-c ## Check format, warnings, types and structure

lint-format: lint-tools
	$(CLANG_FORMAT) --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff format --quiet --diff

lint-includes:
	config/make/check-includes

lint-calls: $(call objects,$(SOURCES) $(call sources,server load))
	config/make/check-calls $^

lint-tags:
	config/make/check-tags $(C_FILES)

lint-scripts: lint-tools
	shellcheck $(SCRIPTS)

lint-python: lint-tools
	$(VENV)/bin/ruff check --quiet
	$(if $(TYPED_FILES),$(VENV)/bin/mypy $(TYPED_FILES))

# bench/peers/ is left out, since it needs the headers of other engines. llama/ needs ggml's, which
# llama.mk fetches and puts into INCLUDES.
CHECKED := $(patsubst %.c,$(BUILD)/lint/%.ok,$(filter-out bench/peers/%,$(filter %.c,$(C_FILES))))

# Both architectures' kernels are checked on any machine, one of them with a cross compiler.
LINT_CC := $(CC)
$(BUILD)/lint/$(KERNELS_x86_64)/%:  LINT_CC := x86_64-linux-gnu-gcc
$(BUILD)/lint/$(KERNELS_aarch64)/%: LINT_CC := aarch64-linux-gnu-gcc
CROSS_x86_64  := gcc-aarch64-linux-gnu libc6-dev-arm64-cross
CROSS_aarch64 := gcc-x86-64-linux-gnu libc6-dev-amd64-cross

lint-c: $(CHECKED)

$(BUILD)/lint/%.ok: %.c .clang-tidy $(BUILD)/settings | lint-tools
	echo "  lint   $<"
	mkdir -p $(@D)
	$(LINT_CC) $(call flags_for,$<) -Werror -fsyntax-only -MMD -MP -MT $@ -MF $@.d $<
	clang-tidy --quiet $< -- $(call flags_for,$<) --target=$$($(LINT_CC) -dumpmachine) -fno-caret-diagnostics
	touch $@

.PHONY: lint-tools format lint lint-format lint-includes lint-calls lint-tags lint-scripts \
        lint-python lint-c
-include $(wildcard $(CHECKED:=.d))
