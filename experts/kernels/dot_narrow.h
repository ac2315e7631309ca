/* dot_narrow.h - tile_int.h's dot product, for CPUs whose byte products come in 16-bit lanes.
 *
 * For codes of up to 7 bits, a chain's products add up in those lanes, which are widened to 32
 * bits only at the end. A lane may wrap around on the way, but its final sum fits: at most 16 * 16
 * * 127 for a step of 5-bit codes, 8 * 32 * 127 for half a step of 6-bit ones, and 62 *
 * BOUNDED_SUM for half a step of 7-bit levels. 8-bit codes are widened after every quad. The
 * including file gives
 *
 *     multiply_pairs(is_signed, weights, x)   in each 16-bit lane, the sum of two byte products
 *     add_halves(lanes)                       in each 32-bit word, the sum of its two signed lanes
 */
#pragma once

#include "experts/kernels/vector.h"

/* Prepares a quad for int_dot. 8-bit codes are made signed, since two unsigned products would
 * overflow a lane. Narrower codes stay as they are. */
static ALWAYS_INLINE vu32 int_weights(struct codes codes, vu32 quad)
{
    return codes.bits == 8 ? quad ^ 0x80808080 : quad;
}

/* The value that a dot product starts from: correction - less, scaled from an offset of 8 to the
 * codes' own. Codes that are signed or have no offset start from 0. */
static ALWAYS_INLINE vi32 int_start(struct codes codes, vu32 correction, vu32 less)
{
    if (codes.bits == 8 || !codes.offset)
        return (vi32){0};

    vu16 for_eight = (vu16)correction - (vu16)less;
    if (codes.offset < 8)
        return (vi32)((vi16)for_eight >> __builtin_ctz(8 / codes.offset));
    return (vi32)(for_eight << __builtin_ctz(codes.offset / 8));
}

/* Adds the products of a quad of weights and a quad of inputs to dots. They add up in 16-bit lanes
 * for codes of up to 7 bits, and in 32-bit lanes for those of 8. */
static ALWAYS_INLINE vi32 int_dot(struct codes codes, vi32 dots, vu32 weights, vu32 x)
{
    vu16 products = multiply_pairs(codes.bits == 8, weights, x);
    return codes.bits == 8 ? dots + add_halves(products) : (vi32)((vu16)dots + products);
}

/* Turns what int_dot has accumulated into one 32-bit sum for each row. */
static ALWAYS_INLINE vi32 int_finish(struct codes codes, vi32 dots)
{
    return codes.bits == 8 ? dots : add_halves((vu16)dots);
}
