/* avx512.c - every kernel on AVX-512 with VNNI: Cascade Lake, Zen 4 and later. */
#define ISA_NAME "avx512"

#include "experts/kernels/x86/avx512.h"

#include "experts/kernels/block_ops.h"
#include "experts/kernels/tile_fma.h"
#include "experts/kernels/tile_int.h"

FMA_FORMATS(DEFINE_FLOAT_TILE)
INT_FORMATS(DEFINE_INT_TILE)

const struct isa isa_avx512 = {
    .name = ISA_NAME,
    .kernels = {FMA_FORMATS(FLOAT_KERNEL) INT_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
