/* quantize.h - f32 weights to FORMAT_Q8_0 or FORMAT_Q4_0, for --weights. */
#pragma once

#include "experts/storage/step.h"

/* Quantizes finite floats. Returns the magnitude of the largest scale, which is infinite if a
 * weight is beyond the reach of an f16 scale: the step is then of no use. */
float quantize(enum format_id format, const struct step *floats, struct step *step);

/* Scales are multiples of 2^-24. If none is above this, rounding them has cost real accuracy. */
#define QUANTIZE_COARSE_SCALE 0x1p-21F
