/* float_step.h - reads bf16 weights from a step, whether they are plain or packed into 12 bits. The
 * including file gives load_table and lookup, as for int_step.h. */
#pragma once

#include "experts/formats/bf12.h"
#include "experts/kernels/vector.h"

struct float_step {
    const struct format *format;
    const uint8_t *header, *planes, *spill;
};

/* Loads vector v of a plane of nibbles, one to a byte. Two such planes share each stored plane, the
 * even one in the low nibbles. */
static ALWAYS_INLINE vu32 load_nibbles(const uint8_t *planes, size_t plane, size_t v)
{
    return load_words(plane_at(planes, 4, plane / 2, v)) >> plane % 2 * 4 & 0x0f0f0f0f;
}

/* Weights 2 * pair and 2 * pair + 1, as two bf16 in each lane, for the rows of vector v. */
static ALWAYS_INLINE vu32 load_bf16_pairs(struct float_step step, size_t pair, size_t v)
{
    if (step.format->coding == CODING_BF16)
        return load_words(plane_at(step.planes, 4, pair, v));

    /* bf12.h draws what this undoes. */
    vu16 lows = (vu16)load_words(plane_at(step.planes, 4, pair / 2, v));
    vu32 nibbles = load_nibbles(step.planes + BF12_LOW_BYTES, pair / 2, v);
    vu16 highs = (vu16)(step.spill ? nibbles | load_nibbles(step.spill, pair / 2, v) << 4
                                   : lookup(load_table(step.header), nibbles));
    return (vu32)(pair % 2 ? lows >> 8 | highs << 8 : lows ^ ((lows ^ highs) & 0xff00));
}
