#include "experts/formats/stored.h"

// clang-format off
const struct storage_type storage_types[STORAGE_COUNT] = {
    /*                  name  values bytes */
    [STORAGE_F32]   = {"f32",     1,   4},
    [STORAGE_F16]   = {"f16",     1,   2},
    [STORAGE_BF16]  = {"bf16",    1,   2},
    [STORAGE_Q8_0]  = {"q8_0",   32,  34},
    [STORAGE_Q4_0]  = {"q4_0",   32,  18},
    [STORAGE_Q4_1]  = {"q4_1",   32,  20},
    [STORAGE_Q5_0]  = {"q5_0",   32,  22},
    [STORAGE_Q5_1]  = {"q5_1",   32,  24},
    [STORAGE_Q4_K]  = {"q4_k",  256, 144},
    [STORAGE_Q5_K]  = {"q5_k",  256, 176},
    [STORAGE_Q6_K]  = {"q6_k",  256, 210},
    [STORAGE_MXFP4] = {"mxfp4",  32,  17},
    [STORAGE_E4M3]  = {"fp8",     1,   1},
    [STORAGE_E2M1]  = {"mxfp4",   2,   1},
    [STORAGE_INT4]  = {"int4",    2,   1},
    [STORAGE_E8M0]  = {"e8m0",    1,   1},
};
// clang-format on
