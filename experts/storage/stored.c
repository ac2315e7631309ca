#include "experts/storage/stored.h"

/* The widest group of inputs, from 256 down to 32 by halves, that always lies within one scale
 * block, or 0 if even a step would straddle two. */
static unsigned widest_group(const struct stored *stored)
{
    size_t width = stored_scale_blocks(stored) > 1 ? stored->block_cols : MAX_GROUP;

    for (unsigned group = MAX_GROUP; group >= STEP; group /= 2)
        if (width % group == 0)
            return group;
    return 0;
}

/* The format that holds both the values and their separate scales exactly. f32 is the last
 * resort. */
static enum format_id scaled_format(const struct stored *stored)
{
    enum storage scales = stored->scales.type;

    switch (stored->values.type) {
    case STORAGE_E4M3:
        return FORMAT_FP8;
    case STORAGE_E2M1:
        return scales == STORAGE_E8M0 ? FORMAT_MXFP4 : FORMAT_F32;
    case STORAGE_INT4:
        if (scales != STORAGE_BF16 && scales != STORAGE_F16)
            return FORMAT_INT4_ZEROS;
        if (scales == STORAGE_BF16)
            return stored->zeros.name ? FORMAT_INT4_ZEROS_BF16 : FORMAT_INT4;
        /* q4_0 repeats a scale for every 32 weights, which is too much for a whole row's. */
        return stored->zeros.name || stored->block_cols > MAX_GROUP ? FORMAT_INT4_ZEROS_F16
                                                                    : FORMAT_Q4_0;
    case STORAGE_INT8:
    case STORAGE_UINT8:
        return FORMAT_INT8;
    default:
        return FORMAT_F32;
    }
}

struct matrix stored_shape(const struct stored *stored)
{
    unsigned group = stored->scales.name ? widest_group(stored) : MAX_GROUP;
    enum format_id format = storage_types[stored->values.type].format;

    if (stored->scales.name && !stored->matrix_scale.name)
        format = group ? scaled_format(stored) : FORMAT_F32;
    return matrix_shape(format, stored->rows, stored->cols, group);
}
