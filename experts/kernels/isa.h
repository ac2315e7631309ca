/* isa.h - the instruction sets that have kernels, and which of them this CPU runs. */
#pragma once

#include "base/error.h"
#include "experts/formats/format.h"

struct isa;

/* The best instruction set that the CPU runs, up to cap: "auto" or NULL, or a name such as "avx2".
 * An unknown name is ERR_USAGE, with the known ones in the message. */
MUST_CHECK enum status isa_choose(const char *cap, const struct isa **isa, struct error *err);

/* The set with this index among those that the CPU runs, from portable at 0 up to the best. It is
 * NULL past the last. */
const struct isa *isa_available(size_t index);

const char *isa_name(const struct isa *isa);

/* Whether bf16 weights should be packed as FORMAT_BF12, because this set then runs them faster.
 * That holds for every set but portable. */
bool isa_packs_bf16(const struct isa *isa);

/* The set, or else its nearest base, whose kernel for a floating-point format takes tokens as f32
 * and so does not round them. That kernel gives the same bits as the f32 kernel on equal weights.
 */
const struct isa *isa_for_f32_tokens(const struct isa *isa, enum format_id format);

/* The name of the kernel that multiplies this format, such as "bf16/avx2". */
const char *isa_kernel_name(const struct isa *isa, enum format_id format);
