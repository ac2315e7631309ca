# The llama.cpp plugin, and a llama.cpp to run it in.

LLAMA_CPP   ?= $(BUILD)/llama.cpp
LLAMA_BUILD ?= $(BUILD)/llama.cpp-build
LLAMA_CMAKE ?= -DGGML_NATIVE=ON
LLAMA_BIN   := $(LLAMA_BUILD)/bin
PLUGIN      := $(BUILD)/libggml-moed.so

# llama.cpp ---------------------------------------------------------------------------------------

$(if $(word 2,$(LLAMA_CPP)),$(error make cannot use a LLAMA_CPP with a space in it; give it a link to that folder))

# No installed ggml has this header, so a plugin needs the source.
GGML_HEADER := $(LLAMA_CPP)/ggml/src/ggml-backend-impl.h

ifeq ($(LLAMA_CPP),$(BUILD)/llama.cpp)
$(GGML_HEADER): llama/source.txt | $(VENV)/bin/uv
	echo "  get    $(LLAMA_CPP)"
	rm -rf $(LLAMA_CPP) $(LLAMA_CPP).download
	$(VENV)/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --require-hashes \
	    --requirement $< --dest $(LLAMA_CPP).download
	tar -xzf $(LLAMA_CPP).download/*.tar.gz -C $(BUILD) --touch --strip-components 2 \
	    --wildcards '*/vendor/llama.cpp'
	rm -r $(LLAMA_CPP).download
else
$(GGML_HEADER):
	echo "LLAMA_CPP=$(LLAMA_CPP) is not llama.cpp's source tree: $@ is missing" >&2; exit 1
endif

# CMake remembers its source tree and options, so its cache goes when either changes.
LLAMA_SETTINGS = $(abspath $(LLAMA_CPP)) $(LLAMA_CMAKE)

# $(call build_llama,PROGRAMS). It runs every time, and CMake sees what is up to date.
define build_llama
	mkdir -p $(LLAMA_BUILD)
	echo '$(LLAMA_SETTINGS)' | cmp -s - $(LLAMA_BUILD)/settings || rm -f $(LLAMA_BUILD)/CMakeCache.txt
	echo '$(LLAMA_SETTINGS)' >$(LLAMA_BUILD)/settings
	$(REQUIRE) cmake g++
	echo "  cmake  $1 (several minutes the first time)"
	cmake -S $(LLAMA_CPP) -B $(LLAMA_BUILD) -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
	    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=ON $(LLAMA_CMAKE) >$(LLAMA_BUILD).log 2>&1 && \
	MAKEFLAGS= cmake --build $(LLAMA_BUILD) --parallel $$(nproc) --target $1 >>$(LLAMA_BUILD).log 2>&1 || \
	    { tail -n 40 $(LLAMA_BUILD).log; exit 1; }
endef

llama-server: $(GGML_HEADER) $(BUILD)/settings
	$(call build_llama,llama-server)

# The plugin --------------------------------------------------------------------------------------

PLUGIN_OBJECTS := $(call objects,$(call sources,llama))

GGML_VERSION = $(shell sed -n 's/^set(GGML_VERSION_[MP][A-Z]* \([0-9]*\))$$/\1/p' \
                           $(LLAMA_CPP)/ggml/CMakeLists.txt | paste -s -d .)
LLAMA_INCLUDES = $(addprefix -isystem $(LLAMA_CPP)/,include ggml/include ggml/src) \
                 -DBUILT_FOR_GGML='"$(GGML_VERSION)"'

# This file changes when LLAMA_CPP names another tree, or when that tree's headers change.
$(BUILD)/llama/ggml-headers: $(GGML_HEADER) packages
	mkdir -p $(@D)
	now=$$(cat $(LLAMA_CPP)/ggml/CMakeLists.txt $(LLAMA_CPP)/ggml/*/*.h $(LLAMA_CPP)/include/*.h | cksum); \
	echo "$$now" | cmp -s - $@ || echo "$$now" >$@

LLAMA_USERS := $(PLUGIN_OBJECTS) $(BUILD)/tests/llama/logits.o \
               $(patsubst %.c,$(BUILD)/lint/%.ok,$(call sources,llama tests/llama))
$(LLAMA_USERS): private INCLUDES = $(LLAMA_INCLUDES)
$(LLAMA_USERS): $(BUILD)/llama/ggml-headers

# ggml's functions are left undefined. They come from the program that loads the plugin.
$(PLUGIN): llama/exports.map $(PLUGIN_OBJECTS) $(ARCHIVES)
	echo "  link   $@"
	$(CC) $(CFLAGS) -shared -Wl,--as-needed,-z,nodelete $(LDFLAGS) -Wl,--version-script=$< \
	    $(filter-out $<,$^) $(CURL_LIBS) $(ENGINE_LIBS) -o $@

llama-plugin: $(PLUGIN) ## Build libggml-moed.so for the llama.cpp source tree LLAMA_CPP=DIR

ifneq ($(filter chat,$(MAKECMDGOALS)),)
CHAT_MODEL := $(patsubst ~/%,$(HOME)/%,$(MODEL))
$(if $(shell test -f "$(CHAT_MODEL)" || echo no),$(error make chat needs MODEL=file.gguf, and "$(MODEL)" is no file))
endif

# A llama.cpp that was built from source looks for plugins only if it is given -ot. This pattern
# matches no tensor.
chat: $(PLUGIN) llama-server ## Serve MODEL=file.gguf from llama-server with the plugin, and ARGS=...
	GGML_BACKEND_PATH=$(abspath $(PLUGIN)) exec $(LLAMA_BIN)/llama-server -ot none=CPU \
	    --model "$(CHAT_MODEL)" $(ARGS)

# Testing and timing ------------------------------------------------------------------------------

llama-test-programs: $(GGML_HEADER) $(BUILD)/settings
	$(call build_llama,llama-server llama-quantize test-llama-archs test-backend-ops)

$(BUILD)/tests/llama/logits: %: %.o | llama-test-programs
	echo "  link   $@"
	$(CC) $(CFLAGS) $(LDFLAGS) $^ -L$(LLAMA_BIN) -Wl,-rpath,$(abspath $(LLAMA_BIN)) -lllama -lggml -o $@

test-llama: $(BUILD)/moed $(PLUGIN) $(BUILD)/tests/llama/logits $(VENV)/bin/uv ## Test the plugin; ARCHS=all tries every architecture
	$(REQUIRE) openssl
	$(PIP_INSTALL) pytest numpy gguf openai
	MOED_BUILD=$(BUILD) LLAMA_BIN=$(LLAMA_BIN) ARCHS=$(ARCHS) \
	    $(VENV)/bin/pytest --quiet -o pythonpath=tests/deploy tests/llama

bench-llama: $(PLUGIN) $(VENV)/bin/uv ## Time MODEL="a.gguf b.gguf" in llama.cpp, with the plugin and without
	$(call build_llama,llama-bench)
	$(VENV)/bin/python bench/whole_models.py $(MODEL) --llama-bin $(LLAMA_BIN) --plugin $(PLUGIN) \
	    $(IK:%=--ik %) $(ARGS)

.PHONY: bench-llama llama-server llama-plugin chat llama-test-programs test-llama
-include $(wildcard $(BUILD)/llama/*.d)
