/* avx512bf16.c - bf16 and fp8 on AVX-512's bf16 dot product, which does twice an FMA's work. */
/* CFLAGS: -mfma -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16 */
#define ISA_NAME      "avx512bf16"
#define FLOAT_OPERAND OPERAND_BF16
#define WORD_VALUES   2
#define E4M3_FACTOR   1.0F

#include "experts/kernels/x86/avx512.h"

#include "experts/kernels/float_step.h"

/* Converts 32 E4M3 values to bf16, exactly. E4M3's subnormals are normal numbers in bf16, so they
 * come from a table. */
static ALWAYS_INLINE vu32 widen_e4m3(const uint8_t *pairs)
{
    static const vu16 subnormals = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
    vu16 codes = (vu16)_mm512_cvtepi8_epi16((__m256i)load_halves(pairs));
    vu16 normal = (codes << 4 & 0x07f0) + ((127 - 7) << 7);
    __mmask32 small = _mm512_testn_epi16_mask((__m512i)codes, _mm512_set1_epi16(0x78));
    vu16 magnitude = (vu16)_mm512_mask_permutexvar_epi16((__m512i)normal, small, (__m512i)codes,
                                                         (__m512i)subnormals);
    return (vu32)(magnitude | (codes & 0x8000));
}

/* The weights for two inputs as a pair of bf16, for the rows of vector v + i. */
static ALWAYS_INLINE vu32 float_weights(struct float_step step, size_t word, size_t v, size_t i)
{
    if (step.format->coding == CODING_E4M3)
        return widen_e4m3(plane_at(step.planes, 2, word, v + i));
    return load_bf16_pairs(step, word, v + i);
}

/* Adds to each lane of sums the two products of its pair of bf16 weights and its pair of bf16 x. */
static ALWAYS_INLINE vf32 float_dot(vf32 sums, vu32 weights, vu32 x)
{
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)x);
}

#include "experts/kernels/block_ops.h"
#include "experts/kernels/tile_float.h"

BF16_FORMATS(DEFINE_FLOAT_TILE)

extern const struct isa isa_avx512vbmi;

const struct isa isa_avx512bf16 = {
    .name = ISA_NAME,
    .base = &isa_avx512vbmi,
    .kernels = {BF16_FORMATS(FLOAT_KERNEL)},
    .ops = &block_ops,
};
