/* avx2.h - what the AVX2 files share. */
#pragma once

#define VECTOR_BYTES 32
#define FLOAT_DEPTH  4 /* 8 registers of weights, and 6 of sums */
#define FLOAT_TOKENS 3
#define INT_TOKENS   4

#include <immintrin.h>

#include "experts/kernels/vector.h"

static ALWAYS_INLINE vf32 vector_fma(vf32 a, vf32 b, vf32 c)
{
    return _mm256_fmadd_ps(a, b, c);
}

static ALWAYS_INLINE vf32 widen_f16(vhalves halves)
{
    return _mm256_cvtph_ps((__m128i)halves);
}

static ALWAYS_INLINE vi32 widen_i8(const uint8_t *from)
{
    return (vi32)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
}

static ALWAYS_INLINE vu32 lookup(const uint8_t table[16], vu32 nibbles)
{
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (vu32)_mm256_shuffle_epi8(entries, (__m256i)nibbles);
}

/* Broadcasts and blends, because vpgatherdd is slower on AMD's cores, and on Intel's older ones. */
static ALWAYS_INLINE vu32 gather(const uint32_t *table, vu16 indexes, size_t half)
{
    uint16_t stored[2 * LANES];

    memcpy(stored, &indexes, sizeof stored);
    __asm__("" : "+m"(stored)); /* loading an index is cheaper than extracting it from a vector */
#define ENTRY(lane) ((__m256i)splat_word(table + stored[2 * (lane) + half]))
#define TWO(lane)   _mm256_blend_epi32(ENTRY(lane), ENTRY((lane) + 1), 0xaa)
#define FOUR(lane)  _mm256_blend_epi32(TWO(lane), TWO((lane) + 2), 0xcc)
    return (vu32)_mm256_blend_epi32(FOUR(0), FOUR(4), 0xf0);
#undef ENTRY
#undef TWO
#undef FOUR
}
