#include "experts/kernels/isa.h"

#include <stdio.h>
#include <string.h>

#include "experts/kernels/kernel.h"

/* Each row names the `const struct isa isa_NAME` of one source file, and tests the CPU for what
 * that file's CFLAGS use. Later rows are faster. The tests run every row that the CPU supports. */
// clang-format off
#if defined(__x86_64__)

#include <cpuid.h>

/* Whether the CPU has F16C. __builtin_cpu_supports knows this feature and the next only in the
 * newest compilers. */
static bool has_f16c(void)
{
    unsigned ecx, unused;
    return __get_cpuid(1, &unused, &unused, &ecx, &unused) && ecx & bit_F16C;
}

static bool has_avxvnni(void)
{
    unsigned eax, unused;
    return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) && eax & bit_AVXVNNI;
}

#define HAS(feature) __builtin_cpu_supports(#feature)
#define ISAS(X) \
    X(portable,   true) \
    X(avx2,       HAS(avx2) && HAS(fma) && has_f16c()) \
    X(avxvnni,    runs_avx2() && has_avxvnni()) \
    X(avx512,     HAS(avx512bw) && HAS(avx512dq) && HAS(avx512vl) && HAS(avx512vnni)) \
    X(avx512vbmi, runs_avx512() && HAS(avx512vbmi)) \
    X(avx512bf16, runs_avx512() && HAS(avx512bf16)) \
    X(zen4,       runs_avx512bf16() && __builtin_cpu_is("amd"))

#else

#include <sys/auxv.h>

#define ISAS(X) \
    X(portable, true) \
    X(neon,     getauxval(AT_HWCAP) & HWCAP_ASIMDDP)

#endif
// clang-format on

#define DECLARE_ISA(name, condition)    \
    extern const struct isa isa_##name; \
    static bool runs_##name(void)       \
    {                                   \
        return condition;               \
    }
#define ISA_ROW(name, condition) {&isa_##name, runs_##name},

ISAS(DECLARE_ISA)

static const struct {
    const struct isa *isa;
    bool (*runs)(void);
} isas[] = {ISAS(ISA_ROW)};

enum status isa_choose(const char *cap, const struct isa **isa, struct error *err)
{
    char known[128] = "auto";

    cap = cap ? cap : "auto";
    for (size_t i = 0; i < COUNT_OF(isas); i++) {
        if (isas[i].runs())
            *isa = isas[i].isa;
        if (strcmp(cap, isas[i].isa->name) == 0)
            return OK;
        size_t length = strlen(known);
        snprintf(known + length, sizeof known - length, ", %s", isas[i].isa->name);
    }
    if (strcmp(cap, "auto") == 0)
        return OK;
    return fail(err, ERR_USAGE, "no instruction set \"%s\" for this architecture; choose from %s",
                cap, known);
}

const struct isa *isa_available(size_t index)
{
    for (size_t i = 0; i < COUNT_OF(isas); i++)
        if (isas[i].runs() && index-- == 0)
            return isas[i].isa;
    return NULL;
}

const char *isa_name(const struct isa *isa)
{
    return isa->name;
}

/* Unpacking takes a byte shuffle, which the portable set has to emulate. */
bool isa_packs_bf16(const struct isa *isa)
{
    return isa != &isa_portable;
}

/* Whether the CPU lacks a set that is the base of one that it runs. There is one such case: Cooper
 * Lake has bf16, but no VBMI. */
static bool is_missing(UNUSED const struct isa *base)
{
#if defined(__x86_64__)
    return base == &isa_avx512vbmi && !runs_avx512vbmi();
#else
    return false;
#endif
}

const struct kernel *isa_kernel(const struct isa *isa, enum format_id format)
{
    while (!isa->kernels[format].tile || is_missing(isa))
        isa = isa->base;
    return &isa->kernels[format];
}

const struct isa *isa_for_f32_tokens(const struct isa *isa, enum format_id format)
{
    while (isa_kernel(isa, format)->operand != OPERAND_F32)
        isa = isa->base;
    return isa;
}

const char *isa_kernel_name(const struct isa *isa, enum format_id format)
{
    return isa_kernel(isa, format)->name;
}
