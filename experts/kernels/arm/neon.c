/* neon.c - every kernel on NEON with dot products: Armv8.2, as in Graviton 2 and later. */
/* CFLAGS: -march=armv8.2-a+dotprod */
#define ISA_NAME     "neon"
#define VECTOR_BYTES 16
#define FLOAT_DEPTH  8 /* 16 registers of weights, and 8 of sums */
#define FLOAT_TOKENS 4
#define INT_OPERAND  OPERAND_I8
#define INT_WIDTH    2
#define INT_TOKENS   4

#include <arm_neon.h>

#include "experts/kernels/vector.h"

static ALWAYS_INLINE vf32 vector_fma(vf32 a, vf32 b, vf32 c)
{
    return vfmaq_f32(c, a, b);
}

static ALWAYS_INLINE vf32 widen_f16(vhalves halves)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(halves));
}

/* Loads a signed byte for each lane, and extends it to 32 bits. */
static ALWAYS_INLINE vi32 widen_i8(const uint8_t *from)
{
    return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_word(from)))));
}

static ALWAYS_INLINE vu32 load_table(const uint8_t table[16])
{
    return load_words(table);
}

/* Replaces each byte of nibbles, from 0 to 15, by that byte of the table. */
static ALWAYS_INLINE vu32 lookup(vu32 table, vu32 nibbles)
{
    return (vu32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)nibbles);
}

/* Subtracts the offset from each code of a quad, since sdot takes signed bytes on both sides. */
static ALWAYS_INLINE vu32 int_weights(struct codes codes, vu32 quad)
{
    return (vu32)((uint8x16_t)quad - vdupq_n_u8((uint8_t)codes.offset));
}

/* A dot product starts from 0: the weights are signed, so no offset needs a correction. */
static ALWAYS_INLINE vi32 int_start(UNUSED struct codes codes, UNUSED vu32 correction,
                                    UNUSED vu32 less)
{
    return (vi32){0};
}

/* Adds to each lane of dots the four products of its signed bytes of weights and of x. */
static ALWAYS_INLINE vi32 int_dot(UNUSED struct codes codes, vi32 dots, vu32 weights, vu32 x)
{
    return vdotq_s32(dots, (int8x16_t)weights, (int8x16_t)x);
}

/* Returns dots as they are, since each lane already holds a row's 32-bit sum. */
static ALWAYS_INLINE vi32 int_finish(UNUSED struct codes codes, vi32 dots)
{
    return dots;
}

#include "experts/kernels/gather_lanes.h"

#include "experts/kernels/block_ops.h"
#include "experts/kernels/grid_gather.h"
#include "experts/kernels/tile_fma.h"
#include "experts/kernels/tile_int.h"

FLOAT_FORMATS(DEFINE_FLOAT_TILE)
INT_FORMATS(DEFINE_INT_TILE)

const struct isa isa_neon = {
    .name = ISA_NAME,
    .kernels = {FLOAT_FORMATS(FLOAT_KERNEL) INT_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
