#include "experts/kernels/isa.h"

#include <stdio.h>
#include <string.h>

#include "experts/kernels/kernel.h"

static bool always(void)
{
    return true;
}

#if defined(__x86_64__)

/* Every CPU with AVX2 and FMA also has F16C. */
static bool runs_avx2(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool runs_avx512(void)
{
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

static bool runs_avx512bf16(void)
{
    return runs_avx512() && __builtin_cpu_supports("avx512bf16");
}

static bool runs_zen4(void)
{
    return runs_avx512bf16() && __builtin_cpu_is("amd");
}

#elif defined(__aarch64__)

#include <sys/auxv.h>

static bool runs_neon(void)
{
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

#endif

/* Each needs all that those before it need. The tests walk this table, so a listed set is a tested
 * set. */
static const struct {
    const struct isa *isa;
    bool (*runs)(void);
} isas[] = {
    {&isa_portable, always},
#if defined(__x86_64__)
    {&isa_avx2, runs_avx2},  {&isa_avx512, runs_avx512}, {&isa_avx512bf16, runs_avx512bf16},
    {&isa_zen4, runs_zen4},
#elif defined(__aarch64__)
    {&isa_neon, runs_neon},
#endif
};

enum status isa_choose(const char *cap, const struct isa **isa, struct error *err)
{
    char known[128] = "auto";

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
    return fail(err, ERR_USAGE, "unknown instruction set \"%s\"; choose from %s", cap, known);
}

const struct isa *isa_available(size_t index)
{
    return index < COUNT_OF(isas) && isas[index].runs() ? isas[index].isa : NULL;
}

const char *isa_name(const struct isa *isa)
{
    return isa->name;
}

/* Unpacking takes a byte shuffle. */
bool isa_packs_bf16(const struct isa *isa)
{
    return isa != &isa_portable;
}

const struct kernel *isa_kernel(const struct isa *isa, enum format_id format)
{
    while (!isa->kernels[format].tile)
        isa = isa->base;
    return &isa->kernels[format];
}

const char *isa_kernel_name(const struct isa *isa, enum format_id format)
{
    return isa_kernel(isa, format)->name;
}
