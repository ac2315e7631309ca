/* avx512.c - every kernel on AVX-512 with VNNI: Cascade Lake, Zen 4 and later. */
/* CFLAGS: -mfma -mavx512bw -mavx512dq -mavx512vl -mavx512vnni */
#define ISA_NAME    "avx512"
#define INT_OPERAND OPERAND_I8

#include "experts/kernels/x86/avx512.h"
#include "experts/kernels/x86/dot_vnni.h"

#include "experts/kernels/block_ops.h"
#include "experts/kernels/grid_gather.h"
#include "experts/kernels/tile_fma.h"
#include "experts/kernels/tile_int.h"

FLOAT_FORMATS(DEFINE_FLOAT_TILE)
INT_FORMATS(DEFINE_INT_TILE)

const struct isa isa_avx512 = {
    .name = ISA_NAME,
    .kernels = {FLOAT_FORMATS(FLOAT_KERNEL) INT_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
