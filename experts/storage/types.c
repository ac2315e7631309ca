#include "experts/storage/types.h"

#include "experts/storage/floats.h"

enum { EVERY_BYTE = 0x01010101 };

/* Four consecutive bytes of row r, from byte `at` on, which need not be aligned. */
static ALWAYS_INLINE uint32_t bytes_at(plane *run, size_t r, size_t at)
{
    unsigned shift = at % 4 * 8;

    return run[at / 4][r] >> shift | run[at / 4 + 1][r] << 1 << (31 - shift);
}

/* Extracts `bits` bits, from bit `shift` up, of each of a word's four bytes. */
static ALWAYS_INLINE uint32_t fields(uint32_t word, unsigned shift, unsigned bits)
{
    return word >> shift & ((1U << bits) - 1) * EVERY_BYTE;
}

/* Plain floats and bare codes ---------------------------------------------------------------- */

static PER_CPU void decode_words(plane *run, size_t s, struct step *step)
{
    planes_copy(step->words, run + s * STEP, STEP);
}

static PER_CPU void decode_halves(plane *run, size_t s, struct step *step)
{
    planes_copy(step->words, run + s * STEP / 2, STEP / 2);
}

static PER_CPU void decode_bytes(plane *run, size_t s, struct step *step)
{
    planes_copy(step->words, run + s * QUADS, QUADS);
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

/* Blocks of eight steps, of which a run has one ---------------------------------------------- */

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

    EACH_ROW (r) {
        step->scale[r] = low_f16(block[0][r]);
        step->min[r] = -low_f16(block[0][r] >> 16);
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

    EACH_ROW (r) {
        uint32_t subscales = bytes_at(block, r, 192 + 2 * s);

        step->scale[r] = low_f16(bytes_at(block, r, 208));
        step->min[r] = 0;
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
    /*                 name    values bytes  format        decode */
    [STORAGE_F32]  = {"F32",       1,   4,  FORMAT_F32,   decode_words},
    [STORAGE_F16]  = {"F16",       1,   2,  FORMAT_F16,   decode_halves},
    [STORAGE_BF16] = {"BF16",      1,   2,  FORMAT_BF16,  decode_halves},
    [2]            = {"Q4_0",     32,  18,  FORMAT_Q4_0,  decode_q4_0},
    [3]            = {"Q4_1",     32,  20,  FORMAT_Q4_1,  decode_q4_1},
    [6]            = {"Q5_0",     32,  22,  FORMAT_Q5_0,  decode_q5_0},
    [7]            = {"Q5_1",     32,  24,  FORMAT_Q5_1,  decode_q5_1},
    [8]            = {"Q8_0",     32,  34,  FORMAT_Q8_0,  decode_q8_0},
    [12]           = {"Q4_K",    256, 144,  FORMAT_Q4_K,  decode_q4_k},
    [13]           = {"Q5_K",    256, 176,  FORMAT_Q5_K,  decode_q5_k},
    [14]           = {"Q6_K",    256, 210,  FORMAT_Q6_K,  decode_q6_k},
    [39]           = {"MXFP4",    32,  17,  FORMAT_MXFP4, decode_mxfp4},
    [STORAGE_E4M3] = {"F8_E4M3",   1,   1,  FORMAT_FP8,   decode_bytes},
    [STORAGE_E2M1] = {"E2M1",      2,   1,  FORMAT_MXFP4, decode_nibbles},
    [STORAGE_INT4] = {"INT4",      2,   1,  FORMAT_INT4,  decode_nibbles},
    [STORAGE_E8M0] = {"F8_E8M0",   1,   1,  FORMAT_F32,   NULL},

    /* Only so that they are refused by name. */
    [10].name = "Q2_K",     [11].name = "Q3_K",     [16].name = "IQ2_XXS",  [17].name = "IQ2_XS",
    [18].name = "IQ3_XXS",  [19].name = "IQ1_S",    [20].name = "IQ4_NL",   [21].name = "IQ3_S",
    [22].name = "IQ2_S",    [23].name = "IQ4_XS",   [29].name = "IQ1_M",    [34].name = "TQ1_0",
    [35].name = "TQ2_0",    [40].name = "NVFP4",    [41].name = "Q1_0",
};
// clang-format on

enum storage storage_named(const char *name)
{
    for (enum storage type = 0; type < GGUF_TYPES; type++)
        if (storage_types[type].decode && strcmp(storage_types[type].name, name) == 0)
            return type;
    return STORAGE_COUNT;
}
