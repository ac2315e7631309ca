BUILD  ?= build
CFLAGS ?= -O2 -g
ARCH   := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine)))

PACKAGES := libmicrohttpd jansson
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
# Contraction stays off so that a product rounds alike in every copy of an inlined loop.
MOED_CFLAGS := -std=c11 -D_GNU_SOURCE -I. -fopenmp -ffp-contract=off -fno-math-errno $(WARNINGS)
MOED_LIBS   := -fopenmp $(shell pkg-config --libs $(PACKAGES)) -lm

KERNEL_DIR_x86_64  := experts/kernels/x86
KERNEL_DIR_aarch64 := experts/kernels/arm
DIRS    := base router experts experts/formats experts/kernels $(KERNEL_DIR_$(ARCH)) \
           experts/checkpoint config server
SOURCES := $(filter-out server/main.c,$(wildcard $(DIRS:%=%/*.c)))
TESTS   := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/test_*.c))
SUPPORT := $(wildcard tests/support/*.c)

all: $(BUILD)/moed

# Only a kernel's own file is compiled for its instruction set.
AVX2   := -mavx2 -mfma -mf16c
AVX512 := $(AVX2) -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
$(BUILD)/experts/kernels/x86/avx2.o:       ISA_CFLAGS := $(AVX2)
$(BUILD)/experts/kernels/x86/avx512.o:     ISA_CFLAGS := $(AVX512)
$(BUILD)/experts/kernels/x86/avx512bf16.o: ISA_CFLAGS := $(AVX512) -mavx512bf16
$(BUILD)/experts/kernels/arm/neon.o:       ISA_CFLAGS := -march=armv8.2-a+dotprod

$(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(MOED_CFLAGS) $(ISA_CFLAGS) $(CPPFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/libmoed.a: $(SOURCES:%.c=$(BUILD)/%.o)
	rm -f $@ && $(AR) rcs $@ $^

$(BUILD)/tests/support.a: $(SUPPORT:%.c=$(BUILD)/%.o)
	rm -f $@ && $(AR) rcs $@ $^

$(BUILD)/moed: $(BUILD)/server/main.o $(BUILD)/libmoed.a
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(MOED_LIBS) -o $@

$(TESTS): %: %.o $(BUILD)/tests/support.a $(BUILD)/libmoed.a
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(MOED_LIBS) -lcmocka -lcurl -o $@

test: all $(TESTS)
	@set -e; for test in $(TESTS); do MOED=$(BUILD)/moed $$test; done

clean:
	rm -rf $(BUILD)

.PHONY: all test clean
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
