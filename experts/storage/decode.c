#include "experts/storage/decode.h"

#include "base/half.h"
#include "experts/storage/floats.h"

enum { HALF_STEP = STEP / 2, K_STEPS = 8 };

static float f16_at(const uint8_t *bytes)
{
    return f16_to_f32((uint16_t)(bytes[0] | bytes[1] << 8));
}

static ALWAYS_INLINE void set_scales(struct quant_step *step, float scale, float min)
{
    step->scale = scale;
    step->min = min;
    step->subscale[0] = step->subscale[1] = step->submin = 1;
}

/* Blocks of one step ------------------------------------------------------------------------- */

/* Byte i holds code i in its low nibble, and code i + 16 in its high one. */
static ALWAYS_INLINE void split_nibbles(const uint8_t *restrict bytes, uint8_t *restrict codes)
{
    for (size_t i = 0; i < HALF_STEP; i++) {
        codes[i] = bytes[i] & 15;
        codes[i + HALF_STEP] = bytes[i] >> 4;
    }
}

/* Bit i of four bytes is worth 16 in code i. */
static ALWAYS_INLINE void add_fifth_bits(const uint8_t *restrict bits, uint8_t *restrict codes)
{
    for (size_t i = 0; i < STEP / 8; i++) {
        /* Give byte j bit j alone, carry it up to that byte's top, and bring it down to 16. */
        uint64_t spread = bits[i] * 0x0101010101010101U & 0x8040201008040201U, eight;
        memcpy(&eight, codes + 8 * i, sizeof eight);
        eight |= (spread + 0x7f7f7f7f7f7f7f7fU) >> 3 & 0x1010101010101010U;
        memcpy(codes + 8 * i, &eight, sizeof eight);
    }
}

/* | scale | min, if any | 4 bytes of fifth bits, if any | 16 bytes of nibbles | */
static ALWAYS_INLINE void decode_small(const uint8_t *row, size_t values, struct quant_step *steps,
                                       bool has_min, bool has_fifth)
{
    for (struct quant_step *step = steps; step < steps + values / STEP; step++) {
        const uint8_t *fifth = row + (has_min ? 4 : 2), *nibbles = fifth + (has_fifth ? 4 : 0);

        set_scales(step, f16_at(row), has_min ? f16_at(row + 2) : 0);
        split_nibbles(nibbles, step->codes);
        if (has_fifth)
            add_fifth_bits(fifth, step->codes);
        row = nibbles + HALF_STEP;
    }
}

void decode_q4_0(const uint8_t *row, size_t values, struct quant_step *steps)
{
    decode_small(row, values, steps, false, false);
}

void decode_q4_1(const uint8_t *row, size_t values, struct quant_step *steps)
{
    decode_small(row, values, steps, true, false);
}

void decode_q5_0(const uint8_t *row, size_t values, struct quant_step *steps)
{
    decode_small(row, values, steps, false, true);
}

void decode_q5_1(const uint8_t *row, size_t values, struct quant_step *steps)
{
    decode_small(row, values, steps, true, true);
}

/* | scale | 32 signed bytes | */
void decode_q8_0(const uint8_t *restrict row, size_t values, struct quant_step *restrict steps)
{
    for (size_t s = 0; s < values / STEP; s++, row += 2 + STEP) {
        set_scales(&steps[s], f16_at(row), 0);
        for (size_t i = 0; i < STEP; i++)
            steps[s].codes[i] = row[2 + i] ^ 128;
    }
}

/* | exponent | 16 bytes of nibbles | */
void decode_mxfp4(const uint8_t *row, size_t values, struct quant_step *steps)
{
    for (size_t s = 0; s < values / STEP; s++, row += 1 + HALF_STEP) {
        set_scales(&steps[s], e8m0_to_f32(row[0]), 0);
        split_nibbles(row + 1, steps[s].codes);
    }
}

/* Blocks of eight steps ---------------------------------------------------------------------- */

/* Twelve bytes hold sixteen 6-bit numbers. Steps 0 to 3 have the low bits of bytes 0 to 7. Steps
 * 4 to 7 have the nibbles of bytes 8 to 11, topped by the two bits that those left over. */
static ALWAYS_INLINE void set_subscales(struct quant_step *step, const uint8_t *bytes, size_t j)
{
    int subscale = j < 4 ? bytes[j] & 63 : (bytes[j + 4] & 15) | bytes[j - 4] >> 6 << 4;
    int submin = j < 4 ? bytes[j + 4] & 63 : bytes[j + 4] >> 4 | bytes[j] >> 6 << 4;

    step->subscale[0] = step->subscale[1] = (int8_t)subscale;
    step->submin = (int8_t)submin;
}

/* | scale | -min | 12 bytes of subscales | 32 bytes of fifth bits, if any | 4 x 32 bytes |
 * Steps 2n and 2n + 1 share run n of the nibbles, and step j has bit j of the fifth bits. */
static ALWAYS_INLINE void decode_k(const uint8_t *restrict row, size_t values,
                                   struct quant_step *restrict steps, bool has_fifth)
{
    for (size_t block = 0; block < values / STEP / K_STEPS; block++) {
        const uint8_t *fifth = row + 16, *nibbles = fifth + (has_fifth ? STEP : 0);
        float scale = f16_at(row), min = -f16_at(row + 2);

#pragma GCC unroll 8
        for (size_t j = 0; j < K_STEPS; j++, steps++) {
            set_scales(steps, scale, min);
            set_subscales(steps, row + 4, j);
            for (size_t i = 0; i < STEP; i++)
                steps->codes[i] = (nibbles[j / 2 * STEP + i] >> j % 2 * 4 & 15) |
                                  (has_fifth && fifth[i] & 1 << j ? 16 : 0);
        }
        row = nibbles + (size_t)K_STEPS * HALF_STEP;
    }
}

void decode_q4_k(const uint8_t *row, size_t values, struct quant_step *steps)
{
    decode_k(row, values, steps, false);
}

void decode_q5_k(const uint8_t *row, size_t values, struct quant_step *steps)
{
    decode_k(row, values, steps, true);
}

/* | 4 x 32 bytes of nibbles | 2 x 32 bytes of bit pairs | 16 signed subscales | scale |
 * Each four steps share two runs of nibbles, low ones first, and one run of bit pairs. */
void decode_q6_k(const uint8_t *restrict row, size_t values, struct quant_step *restrict steps)
{
    for (size_t block = 0; block < values / STEP / K_STEPS; block++, row += 210) {
        float scale = f16_at(row + 208);

#pragma GCC unroll 8
        for (size_t j = 0; j < K_STEPS; j++, steps++) {
            const uint8_t *nibbles = row + (j / 4 * 2 + j % 2) * STEP;
            const uint8_t *pairs = row + 128 + j / 4 * STEP;

            set_scales(steps, scale, 0);
            memcpy(steps->subscale, row + 192 + 2 * j, 2);
            for (size_t i = 0; i < STEP; i++)
                steps->codes[i] = (uint8_t)((nibbles[i] >> j % 4 / 2 * 4 & 15) |
                                            (pairs[i] >> j % 4 * 2 & 3) << 4);
        }
    }
}

/* Bare codes --------------------------------------------------------------------------------- */

static ALWAYS_INLINE void unpack_step(const uint8_t *restrict bytes, size_t per_byte,
                                      struct quant_step *restrict step)
{
    set_scales(step, 1, 0);
    if (per_byte == 1) {
        memcpy(step->codes, bytes, STEP);
        return;
    }
    for (size_t i = 0; i < HALF_STEP; i++) {
        step->codes[2 * i] = bytes[i] & 15;
        step->codes[2 * i + 1] = bytes[i] >> 4;
    }
}

static ALWAYS_INLINE void decode_bare(const uint8_t *row, size_t values, struct quant_step *steps,
                                      size_t per_byte)
{
    for (; values >= STEP; values -= STEP, row += STEP / per_byte)
        unpack_step(row, per_byte, steps++);
    if (values) {
        uint8_t padded[STEP] = {0};
        memcpy(padded, row, divide_up(values, per_byte));
        unpack_step(padded, per_byte, steps);
    }
}

void decode_bytes(const uint8_t *row, size_t values, struct quant_step *steps)
{
    decode_bare(row, values, steps, 1);
}

void decode_nibbles(const uint8_t *row, size_t values, struct quant_step *steps)
{
    decode_bare(row, values, steps, 2);
}
