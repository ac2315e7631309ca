/* avx2.c - every kernel on AVX2, FMA and F16C. */
#define ISA_NAME     "avx2"
#define VECTOR_BYTES 32
#define FLOAT_DEPTH  4 /* 8 registers of weights, and 6 of sums */
#define FLOAT_TOKENS 3
#define INT_WIDTH    1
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

static ALWAYS_INLINE vi32 add_halves(__m256i products)
{
    return (vi32)_mm256_madd_epi16(products, _mm256_set1_epi16(1));
}

static ALWAYS_INLINE vu32 int_weights(struct codes codes, vu32 quad)
{
    return codes.bits == 8 ? quad ^ 0x80808080 : quad;
}

static ALWAYS_INLINE vi32 int_start(UNUSED struct codes codes, UNUSED vi32 correction)
{
    return (vi32){0};
}

/* vpmaddubsw adds two products and saturates at 16 bits. A whole step of 4-bit codes stays below
 * that. 8-bit codes fit only as magnitudes, so their signs go over to x. */
static ALWAYS_INLINE vi32 int_dot(struct codes codes, vi32 dots, vu32 weights, vu32 x)
{
    if (codes.bits == 8) {
        x = (vu32)_mm256_sign_epi8((__m256i)x, (__m256i)weights);
        weights = (vu32)_mm256_abs_epi8((__m256i)weights);
    }
    __m256i products = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
    return codes.bits == 4 ? (vi32)((vi16)dots + (vi16)products) : dots + add_halves(products);
}

static ALWAYS_INLINE vi32 int_finish(struct codes codes, vi32 dots, vi32 correction)
{
    if (codes.bits == 4)
        dots = add_halves((__m256i)dots);
    return codes.bits < 8 && codes.offset ? dots + (correction >> (8 - codes.bits)) : dots;
}

#include "experts/kernels/block_ops.h"
#include "experts/kernels/tile_fma.h"
#include "experts/kernels/tile_int.h"

FMA_FORMATS(DEFINE_FLOAT_TILE)
INT_FORMATS(DEFINE_INT_TILE)

const struct isa isa_avx2 = {
    .name = ISA_NAME,
    .kernels = {FMA_FORMATS(FLOAT_KERNEL) INT_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
