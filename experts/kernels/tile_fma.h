/* tile_fma.h - every floating-point format on f32 multiply-adds. The including file gives
 * widen_f16(halves), and what tile_float.h and float_step.h ask for that is not here. */
#pragma once

#include "experts/kernels/float_step.h"

#define FLOAT_OPERAND OPERAND_F32
#define WORD_VALUES   1

static ALWAYS_INLINE vf32 widen_e4m3(const uint8_t *pairs, size_t which)
{
    vhalves bits = load_halves(pairs);
    vhalves high = which ? bits : bits << 8;
    return widen_f16((high & 0x8000) | (high >> 1 & 0x3f80));
}

static ALWAYS_INLINE vu32 float_weights(struct float_step step, size_t word, size_t v)
{
    if (step.format->coding == CODING_F32)
        return load_words(plane_at(step.planes, 4, word, v));
    if (step.format->coding == CODING_F16)
        return (vu32)widen_f16(load_halves(plane_at(step.planes, 2, word, v)));
    if (step.format->coding == CODING_E4M3)
        return (vu32)widen_e4m3(plane_at(step.planes, 2, word / 2, v), word % 2);

    /* A bf16 is the top half of an f32. */
    vu32 pairs = load_bf16_pairs(step, word / 2, v);
    return word % 2 ? pairs & 0xffff0000 : pairs << 16;
}

static ALWAYS_INLINE vf32 float_dot(vf32 sums, vu32 weights, vu32 x)
{
    return vector_fma((vf32)weights, (vf32)x, sums);
}

#include "experts/kernels/tile_float.h"

// clang-format off
#define FMA_FORMATS(X) \
    X(f32, FORMAT_F32) X(f16, FORMAT_F16) X(bf16, FORMAT_BF16) X(bf12, FORMAT_BF12) X(fp8, FORMAT_FP8)
// clang-format on
