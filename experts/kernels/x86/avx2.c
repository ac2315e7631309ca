/* avx2.c - every kernel on AVX2, FMA and F16C. */
/* CFLAGS: -mavx2 -mfma -mf16c */
#define ISA_NAME    "avx2"
#define INT_OPERAND OPERAND_I8_NARROW
#define INT_TOKENS  3
#define INT_WIDTH   1

#include "experts/kernels/x86/avx2.h"

/* Sums two byte products in each 16-bit lane. vpmaddubsw takes unsigned weights, so signed weights
 * hand their signs over to x. */
static ALWAYS_INLINE vu16 multiply_pairs(bool is_signed, vu32 weights, vu32 x)
{
    if (is_signed) {
        x = (vu32)_mm256_sign_epi8((__m256i)x, (__m256i)weights);
        weights = (vu32)_mm256_abs_epi8((__m256i)weights);
    }
    return (vu16)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
}

/* Adds the two signed 16-bit lanes of each 32-bit word. */
static ALWAYS_INLINE vi32 add_halves(vu16 lanes)
{
    return (vi32)_mm256_madd_epi16((__m256i)lanes, _mm256_set1_epi16(1));
}

#include "experts/kernels/dot_narrow.h"

#include "experts/kernels/block_ops.h"
#include "experts/kernels/grid_gather.h"
#include "experts/kernels/tile_fma.h"
#include "experts/kernels/tile_int.h"

FLOAT_FORMATS(DEFINE_FLOAT_TILE)
INT_FORMATS(DEFINE_INT_TILE)

const struct isa isa_avx2 = {
    .name = ISA_NAME,
    .kernels = {FLOAT_FORMATS(FLOAT_KERNEL) INT_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
