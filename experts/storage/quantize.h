/* quantize.h - f32 weights to FORMAT_Q8_0 or FORMAT_Q4_0, for --weights. */
#pragma once

#include "experts/formats/format.h"

/* Quantizes count steps of finite floats. Returns the magnitude of the largest scale, which is
 * infinite if a weight is beyond the reach of an f16 scale: the steps are then of no use. */
float quantize(enum format_id format, const float *floats, size_t count, struct quant_step *steps);

/* Scales are multiples of 2^-24. If none is above this, rounding them has cost real accuracy. */
#define QUANTIZE_COARSE_SCALE 0x1p-21F
