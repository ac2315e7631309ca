# Checks that take long, or need a build of their own.

SOAK_SECONDS ?= 600
SIGTERMS     ?= 100

TIMED := $(BUILD)/tests/soak/soak $(BUILD)/tests/soak/scaling

$(TIMED:=.o): | test-packages
$(TIMED): %: %.o $(BUILD)/tests/support.a $(ARCHIVES)
	$(call link,-lcmocka $(CURL_LIBS))

soak: $(BUILD)/moed $(BUILD)/tests/soak/soak ## Overload the daemon for SOAK_SECONDS=600, on an idle machine
	MOED=$(BUILD)/moed SOAK_SECONDS=$(SOAK_SECONDS) $(BUILD)/tests/soak/soak

scaling: $(BUILD)/moed $(BUILD)/tests/soak/scaling ## Time the daemon on requests of all sizes, on an idle machine
	MOED=$(BUILD)/moed $(BUILD)/tests/soak/scaling

sigterms: ## Stop a loaded daemon at random moments, SIGTERMS=100 times
	SIGTERMS=$(SIGTERMS) $(MAKE) test TESTS=shutdown

# ThreadSanitizer cannot see the barriers inside an OpenMP runtime, and would report races across
# each of them. Archer, a tool that comes with Clang's runtime, tells it where they are. setarch -R
# turns off address randomization, of which some kernels use more bits than ThreadSanitizer allows.
RACE_TESTS ?= team batcher look_ahead $(filter library_%,$(TESTS)) api experts inference stats serving overload shutdown unread_log keys

race: test-packages ## Run the daemon's and the library's tests under ThreadSanitizer
	$(REQUIRE) clang libclang-rt-dev libomp-dev
	OMP_TOOL_LIBRARIES=$$(clang -print-resource-dir)/../../libarcher.so \
	TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" \
	EMULATOR="$(shell setarch -R true 2>/dev/null && echo setarch -R)" \
	    $(MAKE) test TESTS="$(RACE_TESTS)" BUILD=$(BUILD)/race CC=clang \
	    CFLAGS="-O2 -g1 -Wno-pass-failed -fsanitize=thread -DUNDER_THREAD_SANITIZER"

FUZZERS      ?= $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_SECONDS ?= 300

# The kernels parse nothing, and instrumenting them would add minutes to the build.
fuzz: ## Fuzz each parser for FUZZ_SECONDS=300, or only FUZZERS="json npy"
	$(REQUIRE) clang libclang-rt-dev libomp-dev
	$(MAKE) $(FUZZERS:%=fuzz-%) BUILD=$(BUILD)/fuzz CC=clang KERNEL_CFLAGS=-fno-sanitize=all \
	    CFLAGS="-O1 -g -Wno-pass-failed -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"

$(FUZZERS:%=$(BUILD)/tests/fuzz/fuzz_%): %: %.o $(BUILD)/tests/fuzz/harness.o $(ARCHIVES)
	$(call link,-fsanitize=fuzzer)

# The corpus is kept from run to run. An input that fails is saved beside the program.
$(FUZZERS:%=fuzz-%): fuzz-%: $(BUILD)/tests/fuzz/fuzz_%
	mkdir -p $<.corpus
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=10 -artifact_prefix=$<. $<.corpus tests/fuzz/seeds/$* \
	    2>$<.log || { tail -n 60 $<.log; exit 1; }
	echo "  ok     fuzz_$*: $$(tail -n 1 $<.log)"

.PHONY: soak scaling sigterms race fuzz $(FUZZERS:%=fuzz-%)
-include $(wildcard $(BUILD)/tests/fuzz/*.d $(BUILD)/tests/soak/*.d)
