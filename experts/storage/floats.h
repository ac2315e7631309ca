/* floats.h - steps of weights, to and from f32. */
#pragma once

#include "base/half.h"
#include "experts/storage/step.h"

/* 255 stands for NaN, and gives infinity. */
static inline float e8m0_to_f32(uint32_t exponent)
{
    return f32_from_bits(exponent ? exponent << 23 : f32_to_bits(0x1p-127F));
}

/* The f16 in a word's low half. */
static inline float low_f16(uint32_t word)
{
    return f16_to_f32(word & 0xffff);
}

/* What a step is worth, in a format with no MIN_IN_SCALES. */
void floats_widen(enum format_id format, const struct step *step, struct step *floats);

/* What is too large for bf16 becomes infinite. */
void floats_to_bf16(const struct step *floats, struct step *step);

/* Whether no value in some whole steps' planes is NaN or infinite. True if all of a format's
 * codes are numbers. */
bool floats_finite(enum format_id format, plane const *planes, size_t count);

/* Whether no scale or min of a step is. */
bool floats_finite_scales(const struct step *step);
