/* floats.h - steps of weights, to and from f32. */
#pragma once

#include <math.h>

#include "base/half.h"
#include "experts/storage/step.h"

/* 2^(exponent - 127). 255, which stands for NaN, gives infinity. */
static inline float e8m0_to_f32(uint32_t exponent)
{
    return f32_from_bits(exponent ? exponent << 23 : f32_to_bits(0x1p-127F));
}

/* The f16 in a word's low half. */
static inline float low_f16(uint32_t word)
{
    return f16_to_f32(word & 0xffff);
}

/* Writes the values of a step's weights as f32. The format may not have MIN_IN_SCALES. */
void floats_dequantize(enum format_id format, const struct step *step, struct step *floats);

/* Rounds a step of f32 to bf16, with two consecutive weights in each word. A value that is too
 * large becomes infinite. */
void floats_to_bf16(const struct step *floats, struct step *step);

/* Whether every value in count planes, a multiple of QUADS, is finite. It is true at once for a
 * format whose codes cannot be NaN or infinite. */
bool floats_finite(enum format_id format, plane const *planes, size_t count);

/* Whether all the scales and mins of a step are finite. */
static ALWAYS_INLINE bool floats_finite_scales(const struct step *step)
{
    uint32_t faults = 0;

    for (size_t r = 0; r < PANEL_ROWS; r++)
        faults |= !isfinite(step->scale[r] + step->min[r]);
    return !faults;
}
