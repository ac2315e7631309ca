#include "experts/storage/floats.h"

/* The value of a finite E4M3: a sign, 4 bits of exponent and 3 of fraction. */
static ALWAYS_INLINE float e4m3_to_f32(uint32_t code)
{
    uint32_t magnitude = code & 0x7f, sign = code >> 7 << 31;
    uint32_t subnormal = f32_to_bits((float)(int32_t)magnitude * 0x1p-9F);
    uint32_t normal = (magnitude << 20) + ((127 - 7) << 23);

    return f32_from_bits(sign | (magnitude < 8 ? subnormal : normal));
}

/* The value of code i in a word: one of two 16-bit floats, or one of four E4M3 codes. */
static ALWAYS_INLINE float code_value(enum coding coding, uint32_t word, unsigned i)
{
    switch (coding) {
    case CODING_F16:
        return low_f16(word >> 16 * i);
    case CODING_BF16:
        return f32_from_bits(i ? word & 0xffff0000 : word << 16);
    default:
        return e4m3_to_f32(word >> 8 * i & 0xff);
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

/* Converts a step's plane k of subscales or submins to floats: ones, if the format has none. With
 * SUB_ODD, n becomes 2n + 1. */
static ALWAYS_INLINE void widen_subscales(const struct format *f, const struct step *step, size_t k,
                                          float values[PANEL_ROWS])
{
    const int32_t *stored = step->subscales[k], odd = f->subscale == SUB_ODD;

    if (k >= format_subscale_planes(f)) {
        EACH_ROW (r)
            values[r] = 1;
    } else if (f->subscale == SUB_E4M3) {
        EACH_ROW (r)
            values[r] = e4m3_to_f32((uint32_t)stored[r]);
    } else {
        EACH_ROW (r)
            values[r] = (float)(stored[r] * (1 + odd) + odd);
    }
}

/* Dequantizes a step into out's floats, as scale * subscale * unit * (n - offset) + min * submin.
 * Each weight's n is an unsigned byte of quads. */
static ALWAYS_INLINE void dequantize_integers(const struct format *f, const struct step *step,
                                              plane const *quads, int32_t offset, float unit,
                                              struct step *out)
{
    float subscales[PANEL_ROWS], submins[PANEL_ROWS];

    for (size_t first = 0; first < STEP; first += STEP / 2) {
        size_t segment = first * f->subscales / STEP;

        widen_subscales(f, step, segment, subscales);
        widen_subscales(f, step, f->subscales + segment, submins);
        EACH_ROW (r) {
            float scale = step->scale[r] * subscales[r], min = step->min[r] * submins[r];
            EACH (i, STEP / 2) {
                int32_t code = quads[first / 4 + i / 4][r] >> i % 4 * 8 & 0xff;
                out->floats[first + i][r] = scale * (unit * (float)(code - offset)) + min;
            }
        }
    }
}

/* Looks up a step's entries in the format's grid, and writes the weights' 4-bit codes as quads. A
 * code has the weight's sign in bit 3. */
static ALWAYS_INLINE void expand_entries(const struct format *f, const struct step *step,
                                         plane *quads)
{
    const struct codebook *book = format_codebook(f);
    const uint32_t *words = book->grid->words, *signs = step->words[codebook_index_planes(book)];
    const uint32_t code_mask = book->entry_weights == 8 ? 0x03030303 : 0x07070707;

    for (size_t q = 0; q < QUADS; q++) {
        const size_t entry = 4 * q / book->entry_weights;
        const uint32_t *low = step->words[entry / 4], *high = step->words[f->bits + entry / 4];
        const unsigned shift = entry % 4 * 8, nibble = 4 * q % book->entry_weights;
        const unsigned sign_bit = codebook_sign_bit(q);

        EACH_ROW (r) {
            uint32_t above = high[r] >> shift;
            uint32_t word = words[(int32_t)((low[r] >> shift & 0xff) << 1 | (above & 1))];
            uint32_t codes = word >> (nibble + (above & 2)) & code_mask;

            quads[q][r] = codes | (signs[r] >> sign_bit & 0x01010101) << 3;
        }
    }
}

/* Dequantizes a step of a format that has a codebook. */
static ALWAYS_INLINE void dequantize_levels(const struct format *f, const struct step *step,
                                            struct step *out)
{
    typedef uint8_t sixteen __attribute__((vector_size(16)));
    const struct codebook *book = format_codebook(f);
    plane quads[QUADS];
    sixteen table, codes;

    if (book->grid)
        expand_entries(f, step, quads);
    else
        planes_copy(quads, step->words, QUADS);
    memcpy(&table, book->levels, sizeof table);
    for (uint8_t *at = (uint8_t *)quads; at < (uint8_t *)(quads + QUADS); at += sizeof codes) {
        memcpy(&codes, at, sizeof codes);
#if defined(__clang__)
        codes = __builtin_shufflevector(table, codes);
#else
        codes = __builtin_shuffle(table, codes);
#endif
        memcpy(at, &codes, sizeof codes);
    }
    dequantize_integers(f, step, quads, 1 << (book->level_bits - 1), book->unit, out);
}

PER_CPU void floats_dequantize(enum format_id format, const struct step *restrict step,
                               struct step *restrict floats)
{
    const struct format *f = &formats[format];

    switch (f->coding) {
    case CODING_F32:
        memcpy(floats->floats, step->floats, sizeof step->floats);
        break;
    case CODING_UINT:
        dequantize_integers(f, step, step->words, (int32_t)f->offset, 1, floats);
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
    default:
        dequantize_levels(f, step, floats);
    }
}

PER_CPU void floats_to_bf16(const struct step *floats, struct step *step)
{
    for (size_t w = 0; w < STEP / 2; w++)
        EACH_ROW (r)
            step->words[w][r] = f32_to_bf16(floats->floats[2 * w][r]) |
                                (uint32_t)f32_to_bf16(floats->floats[2 * w + 1][r]) << 16;
}

/* Tests a word's values together. A value is not finite when a run of bits just below its sign is
 * all ones, which is when adding one to that run carries into the sign. */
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
