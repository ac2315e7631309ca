#include "experts/storage/floats.h"

#include <assert.h>

void floats_widen(enum storage type, const void *values, size_t count, float *floats)
{
    const uint16_t *halves = values;
    const uint8_t *bytes = values;

    switch (type) {
    case STORAGE_BF16: // NOLINT(bugprone-branch-clone): it sees no further than the pragmas
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            floats[i] = bf16_to_f32(halves[i]);
        break;
    case STORAGE_F16:
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            floats[i] = f16_to_f32(halves[i]);
        break;
    case STORAGE_E8M0:
        for (size_t i = 0; i < count; i++)
            floats[i] = e8m0_to_f32(bytes[i]);
        break;
    default:
        assert(type == STORAGE_F32);
        memcpy(floats, values, count * sizeof *floats);
    }
}

/* What each code of a format is worth before scaling. */
static void tabulate_codes(const struct format *f, float worth[256])
{
    int fraction_bits = f->coding == CODING_E4M3 ? 3 : 1, one = 1 << fraction_bits;
    int sign = 1 << (f->bits - 1);
    float least = f->coding == CODING_E4M3 ? 0x1p-9F : 0.5F;

    for (int code = 0; code < sign; code++) {
        int exponent = code >> fraction_bits;
        int units = exponent ? (one + code % one) << (exponent - 1) : code;

        worth[code] = (float)units * least;
        worth[code + sign] = -worth[code];
    }
}

void floats_from_steps(enum format_id format, const struct quant_step *restrict steps, size_t count,
                       float *restrict floats)
{
    const struct format *f = &formats[format];
    float worth[256];

    assert(f->min != MIN_IN_SCALES);
    if (f->coding != CODING_UINT)
        tabulate_codes(f, worth);

    for (size_t half = 0; half < 2 * count; half++, floats += STEP / 2) {
        const struct quant_step *step = &steps[half / 2];
        const uint8_t *codes = step->codes + half % 2 * (STEP / 2);
        float scale = step->scale * (float)step->subscale[half % 2];
        float min = step->min * (float)step->submin;

        if (f->coding == CODING_UINT)
            for (size_t i = 0; i < STEP / 2; i++)
                floats[i] = scale * (float)(codes[i] - (int)f->offset) + min;
        else
            for (size_t i = 0; i < STEP / 2; i++)
                floats[i] = scale * worth[codes[i]];
    }
}

void floats_narrow(enum storage type, const float *floats, size_t count, void *values)
{
    uint16_t *halves = values;

    switch (type) {
    case STORAGE_BF16: // NOLINT(bugprone-branch-clone): likewise
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            halves[i] = f32_to_bf16(floats[i]);
        break;
    case STORAGE_F16:
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            halves[i] = f32_to_f16(floats[i]);
        break;
    default:
        assert(type == STORAGE_F32);
        memcpy(values, floats, count * sizeof *floats);
    }
}

/* A value is not finite when a run of bits just below its sign is all ones, which is when adding
 * one to that run carries into the sign. A word's values are tested together. */
bool floats_finite(enum storage type, const void *values, size_t count)
{
    static const uint32_t runs[STORAGE_COUNT] = {
        [STORAGE_F32] = 0x7f800000,
        [STORAGE_F16] = 0x7c007c00,
        [STORAGE_BF16] = 0x7f807f80,
        [STORAGE_E4M3] = 0x7f7f7f7f,
    };
    const uint32_t run = runs[type], one = run & ~(run << 1), sign = run + one;
    const uint8_t *bytes = values;
    size_t size = storage_bytes(type, count);
    uint32_t last = 0;

    if (!run)
        return true;
    memcpy(&last, bytes + size / 4 * 4, size % 4);
    uint32_t carries = (last & run) + one;
#pragma omp simd reduction(| : carries)
    for (size_t i = 0; i < size / 4; i++) {
        uint32_t word;
        memcpy(&word, bytes + 4 * i, sizeof word);
        carries |= (word & run) + one;
    }
    return !(carries & sign);
}
