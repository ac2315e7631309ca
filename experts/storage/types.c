/* types.c - the storage types' table and decoders. A decode_ function fills a struct step from step
 * s of a run, for 32 rows: codes stay codes, one to a byte, and any scales and mins become floats.
 * A comment in | bars | draws the file's block. */
#include "experts/storage/types.h"

#include <math.h>

#include "experts/storage/fields.h"
#include "experts/storage/floats.h"
#include "experts/storage/grids.h"

/* Plain floats and bare codes ---------------------------------------------------------------- */

/* Copies a step of 32-bit floats as they are. */
static PER_CPU void decode_words(plane *run, size_t s, struct step *step)
{
    planes_copy(step->words, run + s * STEP, STEP);
}

/* Copies a step of 16-bit floats as they are, two to a word. */
static PER_CPU void decode_halves(plane *run, size_t s, struct step *step)
{
    planes_copy(step->words, run + s * STEP / 2, STEP / 2);
}

/* Copies a step of E4M3 codes, and sets its scales to 1, which serve if the tensor has no
 * others. */
static PER_CPU void decode_e4m3(plane *run, size_t s, struct step *step)
{
    EACH_ROW (r)
        step->scale[r] = 1;
    planes_copy(step->words, run + s * QUADS, QUADS);
}

/* Copies a step of unsigned bytes as they are, and sets no scales. */
static PER_CPU void decode_unsigned(plane *run, size_t s, struct step *step)
{
    planes_copy(step->words, run + s * QUADS, QUADS);
}

/* Copies a step of signed bytes, and adds 128 to each to make it an unsigned code. */
static PER_CPU void decode_signed(plane *run, size_t s, struct step *step)
{
    EACH_ROW (r) {
        EACH (q, QUADS)
            step->words[q][r] = run[s * QUADS + q][r] ^ 0x80808080;
    }
}

/* Spreads consecutive nibbles, low one first, to a byte each. */
static PER_CPU void decode_nibbles(plane *run, size_t s, struct step *step)
{
    EACH_ROW (r) {
        EACH (q, QUADS) {
            uint32_t four = run[s * QUADS / 2 + q / 2][r] >> q % 2 * 16 & 0xffff;
            uint32_t pairs = (four | four << 8) & 0x00ff00ff;
            step->words[q][r] = fields(pairs | pairs << 4, 0, 4);
        }
    }
}

/* Blocks of one step ------------------------------------------------------------------------- */

/* Decodes 32 codes of row r from the 16 bytes at `at`. Byte i holds code i in its low nibble, and
 * code i + 16 in its high one. Bit i of fifths is the fifth bit of code i; the multiplication
 * spreads four such bits to four bytes. */
static ALWAYS_INLINE void split_nibbles(plane *run, size_t r, size_t at, uint32_t fifths,
                                        struct step *step)
{
    EACH (i, QUADS / 2) {
        uint32_t nibbles = bytes_at(run + i, r, at);
        EACH (half, 2) {
            unsigned q = half * QUADS / 2 + i;
            step->words[q][r] =
                fields(nibbles, half * 4, 4) | ((fifths >> 4 * q & 15) * 0x02040810 & 0x10101010);
        }
    }
}

/* | scale | min, if any | 4 bytes of fifth bits, if any | 16 bytes of nibbles | */
static ALWAYS_INLINE void decode_small(plane *run, size_t s, bool has_min, bool has_fifths,
                                       struct step *step)
{
    const size_t fifths = has_min ? 4 : 2, nibbles = fifths + (has_fifths ? 4 : 0);
    const size_t at = s * (nibbles + STEP / 2);

    EACH_ROW (r) {
        uint32_t head = bytes_at(run, r, at);

        step->scale[r] = low_f16(head);
        step->min[r] = has_min ? low_f16(head >> 16) : 0;
        split_nibbles(run, r, at + nibbles, has_fifths ? bytes_at(run, r, at + fifths) : 0, step);
    }
}

static PER_CPU void decode_q4_0(plane *run, size_t s, struct step *step)
{
    decode_small(run, s, false, false, step);
}

static PER_CPU void decode_q4_1(plane *run, size_t s, struct step *step)
{
    decode_small(run, s, true, false, step);
}

static PER_CPU void decode_q5_0(plane *run, size_t s, struct step *step)
{
    decode_small(run, s, false, true, step);
}

static PER_CPU void decode_q5_1(plane *run, size_t s, struct step *step)
{
    decode_small(run, s, true, true, step);
}

/* | scale | 32 signed bytes | */
static PER_CPU void decode_q8_0(plane *run, size_t s, struct step *step)
{
    EACH_ROW (r) {
        step->scale[r] = low_f16(bytes_at(run, r, 34 * s));
        step->min[r] = 0;
        EACH (q, QUADS)
            step->words[q][r] = bytes_at(run + q, r, 34 * s + 2) ^ 0x80808080;
    }
}

/* | exponent | 16 bytes of nibbles | */
static PER_CPU void decode_mxfp4(plane *run, size_t s, struct step *step)
{
    EACH_ROW (r) {
        step->scale[r] = e8m0_to_f32(bytes_at(run, r, 17 * s) & 0xff);
        step->min[r] = 0;
        split_nibbles(run, r, 17 * s + 1, 0, step);
    }
}

/* Blocks of two steps ------------------------------------------------------------------------ */

/* | scale | 16 bytes of four 2-bit codes each, low bits first | */
static PER_CPU void decode_q2_0(plane *run, size_t s, struct step *step)
{
    const size_t at = s / 2 * 18;

    EACH_ROW (r) {
        step->scale[r] = low_f16(bytes_at(run, r, at));
        step->min[r] = 0;
        EACH (q, QUADS) {
            uint32_t four = bytes_at(run + s % 2 * 2 + q / 4, r, at + 2) >> q % 4 * 8 & 0xff;
            four |= four << 12;
            step->words[q][r] = fields(four | four << 6, 0, 2);
        }
    }
}

/* | 4 E4M3 subscales | 4 x 8 bytes: codes 0 to 7 in the low nibbles, and 8 to 15 in the high |
 * GGUF ignores a subscale's sign. The scale is 1, or NaN if any of the block's subscales is NaN. */
static PER_CPU void decode_nvfp4(plane *run, size_t s, struct step *step)
{
    plane *block = run + s / 2 * 9, *nibbles = block + 1 + s % 2 * 4;

    EACH_ROW (r) {
        uint32_t subscales = fields(block[0][r], 0, 7);

        step->scale[r] = (subscales + EVERY_BYTE) & 0x80808080 ? NAN : 1;
        step->min[r] = 0;
        EACH (k, 2)
            step->subscales[k][r] = (int32_t)(subscales >> (uint32_t)(s % 2 * 16 + k * 8) & 0xff);
        EACH (q, QUADS)
            step->words[q][r] = fields(nibbles[q / 4 * 2 + q % 2][r], q % 4 / 2 * 4, 4);
    }
}

/* Blocks of eight steps, of which a run has one ---------------------------------------------- */

/* | 16 bytes: a 4-bit subscale under a 4-bit submin | 2 x 32 bytes of bit pairs | scale | -min |
 * Each four steps share 32 bytes of bit pairs. */
static PER_CPU void decode_q2_k(plane *block, size_t s, struct step *step)
{
    plane *pairs = block + 4 + s / 4 * QUADS;

    read_block_scales(block, s, 80, true, step);
    EACH_ROW (r) {
        uint32_t subscales = bytes_at(block, r, 2 * s);

        EACH (k, 4)
            step->subscales[k][r] = (int32_t)(subscales >> (k % 2 * 8 + k / 2 * 4) & 15);
        EACH (q, QUADS)
            step->words[q][r] = fields(pairs[q][r], s % 4 * 2, 2);
    }
}

/* | 32 bytes of third bits | 2 x 32 bytes of bit pairs | 12 bytes of subscales | scale |
 * Subscale i is 32 less than a 6-bit number. Its low nibble is in byte i % 8, and its high bits are
 * in byte 8 + i % 4. Each four steps share 32 bytes of bit pairs. Step s has bit s of the third
 * bits. */
static PER_CPU void decode_q3_k(plane *block, size_t s, struct step *step)
{
    plane *pairs = block + (1 + s / 4) * QUADS;

    read_block_scales(block, s, 108, false, step);
    EACH_ROW (r) {
        uint32_t low = fields(bytes_at(block, r, 96 + s % 4 * 2), s / 4 * 4, 4);
        uint32_t high = fields(bytes_at(block, r, 104 + s % 2 * 2), s / 2 * 2, 2);

        EACH (k, 2)
            step->subscales[k][r] = (int32_t)((low | high << 4) >> 8 * k & 63) - 32;
        EACH (q, QUADS)
            step->words[q][r] = fields(pairs[q][r], s % 4 * 2, 2) | fields(block[q][r], s, 1) << 2;
    }
}

/* | scale | 8 x 2 high bits of subscales | their 8 low nibbles | 8 x 16 bytes of nibbles |
 * A subscale is 32 less than its 6-bit number. */
static PER_CPU void decode_iq4_xs(plane *block, size_t s, struct step *step)
{
    const uint32_t place = (uint32_t)s;

    read_block_scales(block, s, 0, false, step);
    EACH_ROW (r) {
        uint32_t low = block[1][r] >> 4 * place & 15, high = block[0][r] >> (16 + 2 * place) & 3;

        step->subscales[0][r] = (int32_t)(low | high << 4) - 32;
        split_nibbles(block + 2 + 4 * s, r, 0, 0, step);
    }
}

/* Step s's subscale (k is 0) or submin (k is 1) in a Q4_K or Q5_K block. Twelve bytes hold these
 * sixteen 6-bit numbers. Steps 0 to 3 have the low six bits of bytes 0 to 7. Steps 4 to 7 have the
 * nibbles of bytes 8 to 11, topped by the two bits left over in bytes 0 to 7. */
static ALWAYS_INLINE int32_t k_subscale(plane words[3], size_t r, uint32_t s, unsigned k)
{
    uint32_t early = words[k][r] >> s % 4 * 8, late = words[2][r] >> (s % 4 * 8 + k * 4);

    return (int32_t)(s < 4 ? early & 63 : (late & 15) | (early >> 2 & 48));
}

/* | scale | -min | 12 bytes of subscales | 32 bytes of fifth bits, if any | 4 x 32 bytes |
 * Steps 2n and 2n + 1 share the nth 32 bytes of nibbles. Step s has bit s of the fifth bits. */
static ALWAYS_INLINE void decode_k(plane *block, size_t s, bool has_fifths, struct step *step)
{
    plane *fifths = block + 4, *nibbles = fifths + (has_fifths + s / 2) * QUADS;

    read_block_scales(block, s, 0, true, step);
    EACH_ROW (r) {
        EACH (k, 2)
            step->subscales[k][r] = k_subscale(block + 1, r, s, k);
        EACH (q, QUADS)
            step->words[q][r] = fields(nibbles[q][r], s % 2 * 4, 4) |
                                (has_fifths ? fields(fifths[q][r], s, 1) << 4 : 0);
    }
}

static PER_CPU void decode_q4_k(plane *block, size_t s, struct step *step)
{
    decode_k(block, s, false, step);
}

static PER_CPU void decode_q5_k(plane *block, size_t s, struct step *step)
{
    decode_k(block, s, true, step);
}

/* | 4 x 32 bytes of nibbles | 2 x 32 bytes of bit pairs | 16 signed subscales | scale |
 * Each four steps share 64 bytes of nibbles, low nibbles first, and 32 bytes of bit pairs. */
static PER_CPU void decode_q6_k(plane *block, size_t s, struct step *step)
{
    plane *nibbles = block + (s / 4 * 2 + s % 2) * QUADS, *pairs = block + (4 + s / 4) * QUADS;

    read_block_scales(block, s, 208, false, step);
    EACH_ROW (r) {
        uint32_t subscales = bytes_at(block, r, 192 + 2 * s);

        EACH (k, 2)
            step->subscales[k][r] = (int32_t)(subscales << (24 - 8 * k)) >> 24;
        EACH (q, QUADS)
            step->words[q][r] =
                fields(nibbles[q][r], s % 4 / 2 * 4, 4) | fields(pairs[q][r], s % 4 * 2, 2) << 4;
    }
}

/* The table ---------------------------------------------------------------------------------- */

// clang-format off
const struct storage_type storage_types[STORAGE_COUNT] = {
    /*                 name    values bytes  format          decode */
    [STORAGE_F32]  = {"F32",       1,   4,  FORMAT_F32,     decode_words},
    [STORAGE_F16]  = {"F16",       1,   2,  FORMAT_F16,     decode_halves},
    [STORAGE_BF16] = {"BF16",      1,   2,  FORMAT_BF16,    decode_halves},
    [STORAGE_E4M3] = {"F8_E4M3",   1,   1,  FORMAT_FP8,     decode_e4m3},
    [2]            = {"Q4_0",     32,  18,  FORMAT_Q4_0,    decode_q4_0},
    [3]            = {"Q4_1",     32,  20,  FORMAT_Q4_1,    decode_q4_1},
    [6]            = {"Q5_0",     32,  22,  FORMAT_Q5_0,    decode_q5_0},
    [7]            = {"Q5_1",     32,  24,  FORMAT_Q5_1,    decode_q5_1},
    [8]            = {"Q8_0",     32,  34,  FORMAT_Q8_0,    decode_q8_0},
    [10]           = {"Q2_K",    256,  84,  FORMAT_Q2_K,    decode_q2_k},
    [11]           = {"Q3_K",    256, 110,  FORMAT_Q3_K,    decode_q3_k},
    [12]           = {"Q4_K",    256, 144,  FORMAT_Q4_K,    decode_q4_k},
    [13]           = {"Q5_K",    256, 176,  FORMAT_Q5_K,    decode_q5_k},
    [14]           = {"Q6_K",    256, 210,  FORMAT_Q6_K,    decode_q6_k},
    [16]           = {"IQ2_XXS", 256,  66,  FORMAT_IQ2_XXS, decode_iq2_xxs},
    [17]           = {"IQ2_XS",  256,  74,  FORMAT_IQ2_XS,  decode_iq2_xs},
    [18]           = {"IQ3_XXS", 256,  98,  FORMAT_IQ3_XXS, decode_iq3_xxs},
    [20]           = {"IQ4_NL",   32,  18,  FORMAT_IQ4_NL,  decode_q4_0},
    [21]           = {"IQ3_S",   256, 110,  FORMAT_IQ3_S,   decode_iq3_s},
    [22]           = {"IQ2_S",   256,  82,  FORMAT_IQ2_S,   decode_iq2_s},
    [23]           = {"IQ4_XS",  256, 136,  FORMAT_IQ4_XS,  decode_iq4_xs},
    [39]           = {"MXFP4",    32,  17,  FORMAT_MXFP4,   decode_mxfp4},
    [40]           = {"NVFP4",    64,  36,  FORMAT_NVFP4,   decode_nvfp4},
    [42]           = {"Q2_0",     64,  18,  FORMAT_Q2_0,    decode_q2_0},
    [STORAGE_E2M1] = {"E2M1",      2,   1,  FORMAT_MXFP4,   decode_nibbles},
    [STORAGE_INT4] = {"INT4",      2,   1,  FORMAT_INT4,    decode_nibbles},
    [STORAGE_NVFP4_CODES] = {"E2M1",  2, 1, FORMAT_NVFP4,   decode_nibbles},
    [STORAGE_UINT8]       = {"UINT8", 1, 1, FORMAT_INT8,    decode_unsigned},
    [STORAGE_INT8]        = {"INT8",  1, 1, FORMAT_INT8,    decode_signed},
    [STORAGE_I32]  = {"I32",       1,   4,  FORMAT_F32,     NULL},
    [STORAGE_I64]  = {"I64",       1,   8,  FORMAT_F32,     NULL},
    [STORAGE_E8M0] = {"F8_E8M0",   1,   1,  FORMAT_F32,     NULL},

    /* Only so that they are refused by name. */
    [9].name  = "Q8_1",   [15].name = "Q8_K",   [19].name = "IQ1_S",  [24].name = "I8",
    [25].name = "I16",    [28].name = "F64",    [29].name = "IQ1_M",  [34].name = "TQ1_0",
    [35].name = "TQ2_0",  [41].name = "Q1_0",
};
// clang-format on

enum storage storage_named(const char *name)
{
    for (enum storage type = 0; type < GGUF_TYPES; type++)
        if (storage_types[type].decode && strcmp(storage_types[type].name, name) == 0)
            return type;
    return STORAGE_COUNT;
}
