/* dot_narrow.h - tile_int.h's dot product, for CPUs whose byte products come in 16-bit lanes.
 *
 * Below 8 bits, the products of a part add up in those lanes, which are widened only at the end.
 * They may wrap on the way, but the result fits: 16 * 16 * 127 for a step of 5-bit codes, and
 * 8 * 32 * 127 for half a step of 6-bit ones. The including file gives
 *
 *     multiply_pairs(is_signed, weights, x)   in each lane, the sum of two products of bytes
 *     add_halves(lanes)                       in each word, the sum of its two signed lanes
 */
#pragma once

#include "experts/kernels/vector.h"

/* Two products of 8-bit codes fit a lane only if the codes are signed. */
static ALWAYS_INLINE vu32 int_weights(struct codes codes, vu32 quad)
{
    return codes.bits == 8 ? quad ^ 0x80808080 : quad;
}

static ALWAYS_INLINE vi32 int_start(struct codes codes, vu32 correction, vu32 less)
{
    if (codes.bits == 8 || !codes.offset)
        return (vi32){0};
    return (vi32)(((vu16)correction - (vu16)less) << (codes.bits - 4));
}

static ALWAYS_INLINE vi32 int_dot(struct codes codes, vi32 dots, vu32 weights, vu32 x)
{
    vu16 products = multiply_pairs(codes.bits == 8, weights, x);
    return codes.bits == 8 ? dots + add_halves(products) : (vi32)((vu16)dots + products);
}

static ALWAYS_INLINE vi32 int_finish(struct codes codes, vi32 dots)
{
    return codes.bits == 8 ? dots : add_halves((vu16)dots);
}
