/* avxvnni.c - integer weights on AVX2 with VNNI: Intel's cores without AVX-512, from Alder Lake. */
/* CFLAGS: -mavx2 -mfma -mf16c -mavxvnni */
#define ISA_NAME    "avxvnni"
#define INT_OPERAND OPERAND_I8
#define INT_TOKENS  4
#define INT_WIDTH   2 /* weights spill, but that takes fewer loads than broadcasting x twice */

#include "experts/kernels/x86/avx2.h"

/* Adds to each lane of dots the four products of its unsigned bytes and its signed bytes. */
static ALWAYS_INLINE vi32 multiply_quads(vi32 dots, vu32 unsigned_bytes, vu32 signed_bytes)
{
    return (vi32)_mm256_dpbusd_avx_epi32((__m256i)dots, (__m256i)unsigned_bytes,
                                         (__m256i)signed_bytes);
}

#include "experts/kernels/x86/dot_vnni.h"

#include "experts/kernels/block_ops.h"
#include "experts/kernels/grid_gather.h"
#include "experts/kernels/tile_int.h"

INT_FORMATS(DEFINE_INT_TILE)

extern const struct isa isa_avx2;

const struct isa isa_avxvnni = {
    .name = ISA_NAME,
    .base = &isa_avx2,
    .kernels = {INT_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
