/* portable.c - every kernel for any CPU, on whatever 16-byte vectors the compiler finds there. */
#define ISA_NAME     "portable"
#define INT_OPERAND  OPERAND_I8_NARROW
#define VECTOR_BYTES 16
#define FLOAT_DEPTH  4
#define FLOAT_TOKENS 2
#define INT_WIDTH    1
#define INT_TOKENS   1

#include "experts/kernels/vector.h"

static ALWAYS_INLINE vf32 vector_fma(vf32 a, vf32 b, vf32 c)
{
    return a * b + c;
}

/* Converts f16 to f32. Weights and scales are finite, so only subnormals need care. */
static ALWAYS_INLINE vf32 widen_f16(vhalves halves)
{
    vu32 bits = __builtin_convertvector(halves, vu32);
    vi32 magnitude = (vi32)(bits & 0x7fff), small = magnitude < 0x400;
    vi32 subnormal = (vi32)(__builtin_convertvector(magnitude, vf32) * 0x1p-24F);
    vi32 normal = (magnitude << 13) + ((127 - 15) << 23);
    return (vf32)((bits & 0x8000) << 16 | (vu32)((small & subnormal) | (~small & normal)));
}

/* Loads a signed byte for each lane, and extends it to 32 bits. */
static ALWAYS_INLINE vi32 widen_i8(const uint8_t *from)
{
    return (vi32){(int8_t)from[0], (int8_t)from[1], (int8_t)from[2], (int8_t)from[3]};
}

static ALWAYS_INLINE vu32 load_table(const uint8_t table[16])
{
    return load_words(table);
}

/* Replaces each byte of nibbles, from 0 to 15, by that byte of the table. */
static ALWAYS_INLINE vu32 lookup(vu32 table, vu32 nibbles)
{
    const uint8_t *entries = (const void *)&table;
    vu32 words;

    UNROLL
    for (size_t lane = 0; lane < LANES; lane++) {
        uint32_t four = nibbles[lane];
        words[lane] = entries[four & 15] | entries[four >> 8 & 15] << 8 |
                      entries[four >> 16 & 15] << 16 | (uint32_t)entries[four >> 24] << 24;
    }
    return words;
}

/* The low (which is 0) or high (1) byte of each 16-bit lane, extended to the whole lane. */
static ALWAYS_INLINE vi16 widen_byte(bool is_signed, vu32 bytes, size_t which)
{
    vu16 high = which ? (vu16)bytes : (vu16)bytes << 8;
    return is_signed ? (vi16)high >> 8 : (vi16)(high >> 8);
}

/* Sums two byte products in each 16-bit lane. x is signed, and the weights are if is_signed. */
static ALWAYS_INLINE vu16 multiply_pairs(bool is_signed, vu32 weights, vu32 x)
{
    return (vu16)(widen_byte(is_signed, weights, 0) * widen_byte(true, x, 0) +
                  widen_byte(is_signed, weights, 1) * widen_byte(true, x, 1));
}

/* Adds the two signed 16-bit lanes of each 32-bit word. */
static ALWAYS_INLINE vi32 add_halves(vu16 lanes)
{
    return ((vi32)((vu32)lanes << 16) >> 16) + ((vi32)lanes >> 16);
}

#include "experts/kernels/dot_narrow.h"

#include "experts/kernels/gather_lanes.h"

#include "experts/kernels/block_ops.h"
#include "experts/kernels/grid_gather.h"
#include "experts/kernels/tile_fma.h"
#include "experts/kernels/tile_int.h"

FLOAT_FORMATS(DEFINE_FLOAT_TILE)
INT_FORMATS(DEFINE_INT_TILE)

const struct isa isa_portable = {
    .name = ISA_NAME,
    .kernels = {FLOAT_FORMATS(FLOAT_KERNEL) INT_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
