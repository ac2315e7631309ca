/* tolerance.h - how far a result may be from float64 arithmetic, given its weights' format.
 *
 * Kernels use the weights exactly, so a product's error comes from rounding its inputs. These
 * functions give the typical size of that error, as an L2 norm relative to the result's. A test
 * allows a small multiple of it: the fewer values the test compares, the larger the multiple.
 */
#pragma once

#include <math.h>

#include "experts/formats/format.h"

/* The typical error of one matrix times a token. */
static inline double product_error(enum format_id format)
{
    switch (formats[format].coding) {
    case CODING_F32:
    case CODING_F16:
        /* Inputs stay f32. A sum of up to 1,000 terms gathers about 8 roundings of 2^-24. */
        return 8 * 0x1p-24;
    case CODING_BF16:
    case CODING_BF12:
    case CODING_E4M3:
        /* Inputs become bf16, whose values are 2^-7 / 1.35 of their size apart, on average.
         * Rounding to a grid leaves an error of 1 / sqrt(12) of its spacing. */
        return 0x1p-7 / 1.35 / sqrt(12);
    default:
        /* Each 32 inputs become integers. The largest input, which is about 2.4 standard deviations
         * in size, becomes 120 or more. */
        return 2.4 / 120 / sqrt(12);
    }
}

/* The typical error of an expert, whose three products have independent errors. */
static inline double expert_error(enum format_id gate, enum format_id up, enum format_id down)
{
    return hypot(hypot(product_error(gate), product_error(up)), product_error(down));
}
