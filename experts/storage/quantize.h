/* quantize.h - f32 weights to FORMAT_Q8_0 or FORMAT_Q4_0, for --weights. */
#pragma once

#include "experts/storage/step.h"

/* Quantizes a step of finite floats, and returns the largest magnitude among its scales. That is
 * infinite if a weight is too large for any f16 scale, and the step must then be discarded. */
float quantize(enum format_id format, const struct step *floats, struct step *step);

/* An f16 is a multiple of 2^-24. If a matrix's largest scale is below this, its scales have 3 bits
 * of precision or fewer, and rounding them has cost real accuracy. */
#define QUANTIZE_COARSE_SCALE 0x1p-21F
