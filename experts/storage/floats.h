/* floats.h - rows of weights, to and from f32. */
#pragma once

#include "base/half.h"
#include "experts/storage/stored.h"

/* 255 stands for NaN, and gives infinity. */
static inline float e8m0_to_f32(uint8_t exponent)
{
    return exponent ? f32_from_bits((uint32_t)exponent << 23) : 0x1p-127F;
}

/* From a storage type that has no decoder. */
void floats_widen(enum storage type, const void *values, size_t count, float *floats);

/* From the steps of a format with no MIN_IN_SCALES. Writes STEP floats for each. */
void floats_from_steps(enum format_id format, const struct quant_step *steps, size_t count,
                       float *floats);

/* Rounds to F32, F16 or BF16. What is too large for the type becomes infinite. */
void floats_narrow(enum storage type, const float *floats, size_t count, void *values);

/* Whether no value is NaN or infinite. True of types whose every code is a number. */
bool floats_finite(enum storage type, const void *values, size_t count);
