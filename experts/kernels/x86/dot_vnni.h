/* dot_vnni.h - tile_int.h's dot product on VNNI, which takes the weights as unsigned bytes.
 * The including file gives multiply_quads(dots, unsigned_bytes, signed_bytes). */
#pragma once

#include "experts/kernels/vector.h"

/* Raises the offset of a quad's codes to the one that a block's correction cancels. Codes with no
 * offset stay as they are. */
static ALWAYS_INLINE vu32 int_weights(struct codes codes, vu32 quad)
{
    return codes.offset ? quad + (cancelled_offset(INT_OPERAND) - codes.offset) * 0x01010101 : quad;
}

/* The value that a dot product starts from: correction - less, or 0 for codes with no offset. */
static ALWAYS_INLINE vi32 int_start(struct codes codes, vu32 correction, vu32 less)
{
    return codes.offset ? (vi32)(correction - less) : (vi32){0};
}

/* Adds to each lane of dots the four products of its unsigned weights and its signed bytes of x. */
static ALWAYS_INLINE vi32 int_dot(UNUSED struct codes codes, vi32 dots, vu32 weights, vu32 x)
{
    return multiply_quads(dots, weights, x);
}

/* Returns dots as they are, since each lane already holds a row's 32-bit sum. */
static ALWAYS_INLINE vi32 int_finish(UNUSED struct codes codes, vi32 dots)
{
    return dots;
}
