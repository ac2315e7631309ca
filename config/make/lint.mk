# Formatting and static checks. Their settings are .clang-format, .clang-tidy, ruff.toml and mypy.ini.

find = $(sort $(shell find $(wildcard base router experts config server bench python tests) \
                           -name '$1' -not -path '*/build/*' -not -path '*/.*'))
C_FILES      := $(call find,*.[ch])
PYTHON_FILES := $(call find,*.py)
TYPED_FILES  := $(foreach file,$(PYTHON_FILES),$(if $(findstring tests/,$(file)),,$(file)))
SCRIPTS      := .ci/run tests/run config/make/require config/make/check-includes $(call find,*.sh)

# Each version lays code out a little differently, so everybody gets the same one.
CLANG_FORMAT := $(VENV)/bin/clang-format

lint-tools: test-packages $(VENV)/bin/uv
	$(REQUIRE) clang clang-tidy libomp-dev shellcheck
	$(PIP_INSTALL) clang-format==14.0.6 'ruff==0.17.*' 'mypy==2.5.*' numpy

format: lint-tools ## Format the C and the Python
	$(CLANG_FORMAT) -i $(C_FILES)
	$(VENV)/bin/ruff format --quiet

lint: lint-format lint-includes lint-scripts lint-python lint-c ## Check format, warnings, types and includes

lint-format: lint-tools
	$(CLANG_FORMAT) --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff format --quiet --diff

lint-includes:
	config/make/check-includes

lint-scripts: lint-tools
	shellcheck $(SCRIPTS)

lint-python: lint-tools
	$(VENV)/bin/ruff check --quiet
	$(if $(TYPED_FILES),$(VENV)/bin/mypy $(TYPED_FILES))

# These need the headers of another architecture, or of a peer.
FOREIGN := $(addsuffix /%,$(filter-out $(DIRS),$(KERNELS_x86_64) $(KERNELS_aarch64)) bench/peers)
CHECKED := $(patsubst %.c,$(BUILD)/lint/%.ok,$(filter-out $(FOREIGN),$(filter %.c,$(C_FILES))))

lint-c: $(CHECKED)

$(BUILD)/lint/%.ok: %.c .clang-tidy $(BUILD)/settings | lint-tools
	echo "  lint   $<"
	mkdir -p $(@D)
	$(CC) $(call flags_for,$<) -Werror -fsyntax-only -MMD -MP -MT $@ -MF $@.d $<
	clang-tidy --quiet $< -- $(call flags_for,$<) -fno-caret-diagnostics
	touch $@

.PHONY: lint-tools format lint lint-format lint-includes lint-scripts lint-python lint-c
-include $(wildcard $(CHECKED:=.d))
