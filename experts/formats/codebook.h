/* codebook.h - what a weight's bits mean, and the tables for the codings that need one.
 *
 * In the simple case, a weight is a 4-bit code that picks one of 16 levels.
 *
 * The IQ2 and IQ3 codings go further. An index of 8 to 10 bits picks an entry of a grid, and the
 * entry gives the magnitudes of 8 or 4 consecutive weights. Each weight also has a sign. A step is
 *
 *     indexes   1 or 2 planes   the low 8 bits of each entry's index, four to a word
 *     signs     1 plane         byte j has the sign of weight j of each quad, 1 for negative
 *
 *                               bit     7 6 5 4 3 2 1 0
 *                               quad    H F D B G E C A
 *
 * An index's higher bits lie in the group's header, which has a plane for each such bit of each
 * plane of indexes. There, bit s of a byte belongs to that byte's index in step s.
 *
 * A magnitude's 3-bit code, with the sign above it, is again a 4-bit code for one of 16 levels.
 */
#pragma once

#include <stdint.h>

#include "base/compiler.h"
#include "experts/formats/codebook_data.h"

enum coding {
    CODING_F32,
    CODING_F16,
    CODING_BF16,
    CODING_BF12,
    CODING_E4M3,
    CODING_UINT,
    CODING_E2M1, /* this and the rest have a codebook */
    CODING_IQ4,
    CODING_IQ2_XXS,
    CODING_IQ2_XS,
    CODING_IQ2_S,
    CODING_IQ3_XXS,
    CODING_IQ3_S,
    CODING_COUNT,
};

/* A grid's entries, in the two forms that kernels look them up in. A grid has exactly 2^index_bits
 * entries, so no index can point outside it. */
struct grid {
    /* [256][2], by an index's low byte and then its bit 8. Byte j of a word has the code of weight
     * j in its low nibble, and of any weight j + 4 in its high one. With 10-bit indexes, each
     * nibble holds the 2-bit codes of two entries, and bit 9 picks the upper. */
    const uint32_t *words;

    /* [2][entries], aligned to CACHE_LINE: the codes of the first half of each entry's weights, and
     * then of the second. A half is a byte of four 2-bit codes or two 4-bit ones, low bits first.
     */
    const uint8_t *halves;
};

struct codebook {
    /* Code c stands for unit * (levels[c] - 2^(level_bits - 1)). level_bits is 0 in a coding that
     * has no codebook. */
    unsigned level_bits;
    float unit;
    uint8_t levels[16];

    const struct grid *grid; /* NULL if the codes are stored as they are */
    unsigned index_bits, entry_weights;
};

extern const struct grid grid_iq2_xxs, grid_iq2_xs, grid_iq2_s, grid_iq3_xxs, grid_iq3_s;

// clang-format off
#define E2M1_LEVELS(X) \
    X(0) X(1) X(2) X(3) X(4) X(6) X(8) X(12) X(0) X(-1) X(-2) X(-3) X(-4) X(-6) X(-8) X(-12)

#define PLUS_16(level)  16 + (level),
#define PLUS_64(level)  64 + (level),
#define PLUS_128(level) 128 + (level),

/* In the header, so that a kernel's codebook is a constant. */
static const struct codebook codebooks[CODING_COUNT] = {
    /*                 bits unit    levels                     grid        index  weights */
    [CODING_E2M1]    = {5,  0.5F,   {E2M1_LEVELS(PLUS_16)},    NULL,           0, 0},
    [CODING_IQ4]     = {8,  1,      {IQ4_LEVELS(PLUS_128)},    NULL,           0, 0},
    [CODING_IQ2_XXS] = {7,  0.125F, {IQ2_XXS_LEVELS(PLUS_64)}, &grid_iq2_xxs,  8, 8},
    [CODING_IQ2_XS]  = {7,  0.125F, {IQ2_XS_LEVELS(PLUS_64)},  &grid_iq2_xs,   9, 8},
    [CODING_IQ2_S]   = {7,  0.125F, {IQ2_S_LEVELS(PLUS_64)},   &grid_iq2_s,   10, 8},
    [CODING_IQ3_XXS] = {7,  0.25F,  {IQ3_XXS_LEVELS(PLUS_64)}, &grid_iq3_xxs,  8, 4},
    [CODING_IQ3_S]   = {5,  1,      {IQ3_S_LEVELS(PLUS_16)},   &grid_iq3_s,    9, 4},
};
// clang-format on

/* Whether level_bits is 7 above, for where C asks for a constant expression. */
#define CODING_HAS_7_BIT_LEVELS(coding) ((coding) >= CODING_IQ2_XXS && (coding) <= CODING_IQ3_XXS)

/* The number of a step's planes of indexes; 0 without a grid. */
static ALWAYS_INLINE size_t codebook_index_planes(const struct codebook *book)
{
    return book->entry_weights ? 8 / book->entry_weights : 0;
}

/* The number of bits that an index has above its low 8. */
static ALWAYS_INLINE size_t codebook_high_bits(const struct codebook *book)
{
    return book->entry_weights ? book->index_bits - 8 : 0;
}

/* The bit that a quad has in each byte of the plane of signs. */
static ALWAYS_INLINE unsigned codebook_sign_bit(size_t quad)
{
    return (unsigned)(quad % 2 * 4 + quad / 2);
}
