/* avx2.h - what the AVX2 files share. */
#pragma once

#define VECTOR_BYTES 32
#define FLOAT_DEPTH  4 /* 8 registers of weights, and 6 of sums */
#define FLOAT_TOKENS 3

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

/* Loads a signed byte for each lane, and extends it to 32 bits. */
static ALWAYS_INLINE vi32 widen_i8(const uint8_t *from)
{
    return (vi32)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
}

/* Loads 16 bytes into both halves of a vector, as a table for lookup. */
static ALWAYS_INLINE vu32 load_table(const uint8_t table[16])
{
    return (vu32)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
}

/* Replaces each byte of nibbles, from 0 to 15, by that byte of the table. */
static ALWAYS_INLINE vu32 lookup(vu32 table, vu32 nibbles)
{
    return (vu32)_mm256_shuffle_epi8((__m256i)table, (__m256i)nibbles);
}

/* Loads the pairs of words that the indexes of lanes 0, 1, 4 and 5 pick. */
static ALWAYS_INLINE __m256 gather_pairs(const uint32_t *pairs, const uint8_t *indexes)
{
    __m256i each[4];

    UNROLL
    for (size_t i = 0; i < 4; i++) {
        int64_t pair;
        memcpy(&pair, pairs + 2 * (size_t)indexes[4 * (i / 2 * 4 + i % 2)], sizeof pair);
        each[i] = _mm256_set1_epi64x(pair);
    }
    return (__m256)_mm256_blend_epi32(_mm256_blend_epi32(each[0], each[1], 0xcc),
                                      _mm256_blend_epi32(each[2], each[3], 0xcc), 0xf0);
}

/* For each lane, takes that byte of the lane's word in indexes, and loads the first word of the
 * pair that it picks. If second is not NULL, its negative lanes get the pair's second word.
 * Broadcasts and blends are faster than vpgatherdd on AMD's cores. */
static ALWAYS_INLINE vu32 gather(const uint32_t *pairs, const uint8_t *indexes, size_t byte,
                                 const vi32 *second)
{
    __m256 some = gather_pairs(pairs, indexes + byte),
           rest = gather_pairs(pairs, indexes + 8 + byte);
    __m256 firsts = _mm256_shuffle_ps(some, rest, 0x88),
           seconds = _mm256_shuffle_ps(some, rest, 0xdd);

    return (vu32)(second ? _mm256_blendv_ps(firsts, seconds, (__m256)*second) : firsts);
}
