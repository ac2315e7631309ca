/* avx512.c - every kernel on AVX-512 with VNNI: Cascade Lake, Zen 4 and later. */
#define ISA_NAME   "avx512"
#define INT_WIDTH  2
#define INT_TOKENS 4

#include "experts/kernels/x86/avx512.h"

static ALWAYS_INLINE vf32 widen_f16(vhalves halves)
{
    return _mm512_cvtph_ps((__m256i)halves);
}

static ALWAYS_INLINE vi32 widen_i8(const uint8_t *from)
{
    return (vi32)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
}

/* Any offset is raised to 128, which the correction cancels as it stands. */
static ALWAYS_INLINE vu32 int_weights(struct codes codes, vu32 quad)
{
    return codes.offset ? quad + (128 - codes.offset) * 0x01010101 : quad;
}

static ALWAYS_INLINE vi32 int_start(struct codes codes, vi32 correction)
{
    return codes.offset ? correction : (vi32){0};
}

static ALWAYS_INLINE vi32 int_dot(UNUSED struct codes codes, vi32 dots, vu32 weights, vu32 x)
{
    return (vi32)_mm512_dpbusd_epi32((__m512i)dots, (__m512i)weights, (__m512i)x);
}

static ALWAYS_INLINE vi32 int_finish(UNUSED struct codes codes, vi32 dots, UNUSED vi32 correction)
{
    return dots;
}

#include "experts/kernels/block_ops.h"
#include "experts/kernels/tile_fma.h"
#include "experts/kernels/tile_int.h"

const struct isa isa_avx512 = {
    .name = ISA_NAME,
    .kernels = {FMA_FORMATS(FLOAT_KERNEL) INT_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
