/* tile_fma.h - every floating-point format on f32 multiply-adds. The including file gives
 * widen_f16(halves), and what tile_float.h and float_step.h ask for that is not here. */
#pragma once

#include "experts/kernels/float_step.h"

#define FLOAT_OPERAND OPERAND_F32
#define WORD_VALUES   1

/* An E4M3's bits, moved into an f16, give a number that is this many times too small. */
#define E4M3_FACTOR 256.0F

/* The FP8 weights for one input, divided by E4M3_FACTOR, for the rows of vector v + i. It converts
 * vectors v and v + 1 together, so that the compiler can share that work between two calls. */
static ALWAYS_INLINE vf32 widen_e4m3(const uint8_t *planes, size_t word, size_t v, size_t i)
{
    vu16 pairs = (vu16)load_words(plane_at(planes, 2, word / 2, v));
    vu16 both = (vu16)((vi16)(word % 2 ? pairs : pairs << 8) >> 1) & 0xbf80;
    return widen_f16(load_halves((const vhalves *)&both + i));
}

/* The weights for one input as f32, for the rows of vector v + i. */
static ALWAYS_INLINE vu32 float_weights(struct float_step step, size_t word, size_t v, size_t i)
{
    if (step.format->coding == CODING_F32)
        return load_words(plane_at(step.planes, 4, word, v + i));
    if (step.format->coding == CODING_F16)
        return (vu32)widen_f16(load_halves(plane_at(step.planes, 2, word, v + i)));
    if (step.format->coding == CODING_E4M3)
        return (vu32)widen_e4m3(step.planes, word, v, i);

    /* A bf16 is the top half of an f32. */
    vu32 pairs = load_bf16_pairs(step, word / 2, v + i);
    return word % 2 ? pairs & 0xffff0000 : pairs << 16;
}

/* sums + weights * x in each lane, where the words of weights and x are the bits of f32. */
static ALWAYS_INLINE vf32 float_dot(vf32 sums, vu32 weights, vu32 x)
{
    return vector_fma((vf32)weights, (vf32)x, sums);
}

#include "experts/kernels/tile_float.h"
