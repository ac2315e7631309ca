#include "experts/storage/stored.h"

#include "experts/storage/decode.h"

// clang-format off
const struct storage_type storage_types[STORAGE_COUNT] = {
    /*                  name  values bytes  format        decode */
    [STORAGE_F32]   = {"f32",     1,   4,  FORMAT_F32,   NULL},
    [STORAGE_F16]   = {"f16",     1,   2,  FORMAT_F16,   NULL},
    [STORAGE_BF16]  = {"bf16",    1,   2,  FORMAT_BF16,  NULL},
    [STORAGE_Q8_0]  = {"q8_0",   32,  34,  FORMAT_Q8_0,  decode_q8_0},
    [STORAGE_Q4_0]  = {"q4_0",   32,  18,  FORMAT_Q4_0,  decode_q4_0},
    [STORAGE_Q4_1]  = {"q4_1",   32,  20,  FORMAT_Q4_1,  decode_q4_1},
    [STORAGE_Q5_0]  = {"q5_0",   32,  22,  FORMAT_Q5_0,  decode_q5_0},
    [STORAGE_Q5_1]  = {"q5_1",   32,  24,  FORMAT_Q5_1,  decode_q5_1},
    [STORAGE_Q4_K]  = {"q4_k",  256, 144,  FORMAT_Q4_K,  decode_q4_k},
    [STORAGE_Q5_K]  = {"q5_k",  256, 176,  FORMAT_Q5_K,  decode_q5_k},
    [STORAGE_Q6_K]  = {"q6_k",  256, 210,  FORMAT_Q6_K,  decode_q6_k},
    [STORAGE_MXFP4] = {"mxfp4",  32,  17,  FORMAT_MXFP4, decode_mxfp4},
    [STORAGE_E4M3]  = {"fp8",     1,   1,  FORMAT_FP8,   decode_bytes},
    [STORAGE_E2M1]  = {"mxfp4",   2,   1,  FORMAT_MXFP4, decode_nibbles},
    [STORAGE_INT4]  = {"int4",    2,   1,  FORMAT_INT4,  decode_nibbles},
    [STORAGE_E8M0]  = {"e8m0",    1,   1,  FORMAT_F32,   NULL},
};
// clang-format on

/* The widest group that never straddles two tiles, or 0 if even a step would. */
static unsigned widest_group(const struct stored *stored)
{
    size_t width = stored_tiles(stored) > 1 ? stored->tile_cols : round_up(stored->cols, STEP);

    for (unsigned group = MAX_GROUP; group >= STEP; group /= 2)
        if (width % group == 0)
            return group;
    return 0;
}

/* The format whose header can hold scales that come from another tensor. */
static enum format_id scaled_format(const struct stored *stored)
{
    enum storage scales = stored->scales.type;

    switch (stored->values.type) {
    case STORAGE_E4M3:
        return FORMAT_FP8;
    case STORAGE_E2M1:
        return scales == STORAGE_E8M0 ? FORMAT_MXFP4 : FORMAT_F32;
    case STORAGE_INT4:
        if (stored->zeros.name || (scales != STORAGE_BF16 && scales != STORAGE_F16))
            return FORMAT_INT4_ZEROS;
        return scales == STORAGE_BF16 ? FORMAT_INT4 : FORMAT_Q4_0;
    default:
        return FORMAT_F32;
    }
}

struct matrix stored_shape(const struct stored *stored)
{
    unsigned group = widest_group(stored);
    enum format_id format = storage_types[stored->values.type].format;

    if (stored->scales.name)
        format = group ? scaled_format(stored) : FORMAT_F32;
    return matrix_shape(format, stored->rows, stored->cols, group);
}
