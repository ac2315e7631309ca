#include "experts/storage/floats.h"

#include <math.h>

/* The value of a small float of `bits` bits: a sign, an exponent and a fraction. least is the
 * type's smallest positive value. */
static ALWAYS_INLINE float minifloat(uint32_t code, unsigned bits, unsigned fraction_bits,
                                     float least)
{
    uint32_t magnitude = code & ((1U << (bits - 1)) - 1), sign = code >> (bits - 1) << 31;
    uint32_t rebias = f32_to_bits(least) + ((fraction_bits - 1) << 23);
    uint32_t subnormal = f32_to_bits((float)(int32_t)magnitude * least);
    uint32_t normal = (magnitude << (23 - fraction_bits)) + rebias;

    return f32_from_bits(sign | (magnitude < 1U << fraction_bits ? subnormal : normal));
}

/* The value of code i in a word: one of two 16-bit floats, or one of four E4M3 or E2M1 codes. */
static ALWAYS_INLINE float code_value(enum coding coding, uint32_t word, unsigned i)
{
    switch (coding) {
    case CODING_F16:
        return low_f16(word >> 16 * i);
    case CODING_BF16:
        return f32_from_bits(i ? word & 0xffff0000 : word << 16);
    case CODING_E4M3:
        return minifloat(word >> 8 * i & 0xff, 8, 3, 0x1p-9F);
    default:
        return minifloat(word >> 8 * i & 0xf, 4, 1, 0.5F);
    }
}

/* Dequantizes a step of floating-point codes, per_word to a word. Those of a byte each are
 * multiplied by the step's scales. */
static ALWAYS_INLINE void dequantize_floats(enum coding coding, unsigned per_word,
                                            const struct step *step, struct step *out)
{
    for (size_t w = 0; w < STEP / per_word; w++) {
        EACH_ROW (r) {
            uint32_t word = step->words[w][r];
            float scale = per_word == 4 ? step->scale[r] : 1;
            EACH (i, per_word)
                out->floats[w * per_word + i][r] = scale * code_value(coding, word, i);
        }
    }
}

/* Dequantizes a step of integer codes, by format.h's formula. */
static ALWAYS_INLINE void dequantize_integers(const struct format *f, const struct step *step,
                                              struct step *out)
{
    static const int32_t ones[PANEL_ROWS] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
                                             1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    const int32_t *submin = f->subscales == 1 ? step->subscales[1] : ones;
    const int32_t offset = (int32_t)f->offset;

    for (size_t first = 0; first < STEP; first += STEP / 2) {
        const int32_t *subscale =
            f->subscales ? step->subscales[first * f->subscales / STEP] : ones;

        EACH_ROW (r) {
            float scale = step->scale[r] * (float)subscale[r];
            float min = step->min[r] * (float)submin[r];
            EACH (i, STEP / 2) {
                int32_t code = step->words[first / 4 + i / 4][r] >> i % 4 * 8 & 0xff;
                out->floats[first + i][r] = scale * (float)(code - offset) + min;
            }
        }
    }
}

PER_CPU void floats_dequantize(enum format_id format, const struct step *restrict step,
                               struct step *restrict floats)
{
    switch (formats[format].coding) {
    case CODING_UINT:
        dequantize_integers(&formats[format], step, floats);
        break;
    case CODING_F16:
        dequantize_floats(CODING_F16, 2, step, floats);
        break;
    case CODING_BF16:
        dequantize_floats(CODING_BF16, 2, step, floats);
        break;
    case CODING_E4M3:
        dequantize_floats(CODING_E4M3, 4, step, floats);
        break;
    case CODING_E2M1:
        dequantize_floats(CODING_E2M1, 4, step, floats);
        break;
    default:
        memcpy(floats->floats, step->floats, sizeof step->floats);
    }
}

PER_CPU void floats_to_bf16(const struct step *floats, struct step *step)
{
    for (size_t w = 0; w < STEP / 2; w++)
        EACH_ROW (r)
            step->words[w][r] = f32_to_bf16(floats->floats[2 * w][r]) |
                                (uint32_t)f32_to_bf16(floats->floats[2 * w + 1][r]) << 16;
}

/* A value is not finite when a run of bits just below its sign is all ones, which is when adding
 * one to that run carries into the sign. A word's values are tested together. */
PER_CPU bool floats_finite(enum format_id format, plane const *planes, size_t count)
{
    static const uint32_t runs[FORMAT_COUNT] = {
        [FORMAT_F32] = 0x7f800000,
        [FORMAT_F16] = 0x7c007c00,
        [FORMAT_BF16] = 0x7f807f80,
        [FORMAT_FP8] = 0x7f7f7f7f,
    };
    const uint32_t run = runs[format], one = run & ~(run << 1), sign = run + one;
    uint32_t lanes[PANEL_ROWS] = {0}, carries = 0;

    if (!run)
        return true;
    for (plane const *end = planes + count; planes < end; planes += QUADS) {
        EACH_ROW (r) {
            uint32_t some = 0;
            EACH (q, QUADS)
                some |= (planes[q][r] & run) + one;
            lanes[r] |= some;
        }
    }
    for (size_t r = 0; r < PANEL_ROWS; r++)
        carries |= lanes[r];
    return !(carries & sign);
}

PER_CPU bool floats_finite_scales(const struct step *step)
{
    uint32_t faults = 0;

    for (size_t r = 0; r < PANEL_ROWS; r++)
        faults |= !isfinite(step->scale[r] + step->min[r]);
    return !faults;
}
