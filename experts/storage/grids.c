/* grids.c - the decoders that grids.h describes. A comment in | bars | draws the file's block. */
#include "experts/storage/grids.h"

#include "experts/storage/fields.h"

/* Exchanges the bits that mask selects with the bits that lie `distance` places above them. */
static ALWAYS_INLINE uint32_t swap_bits(uint32_t word, uint32_t mask, unsigned distance)
{
    uint32_t differing = (word ^ word >> distance) & mask;

    return word ^ differing ^ differing << distance;
}

/* Moves 32 signs from the file's order, in which weight i has bit i, to codebook.h's. That
 * exchanges the two lowest bits of i with its two highest. */
static ALWAYS_INLINE uint32_t arrange_signs(uint32_t signs)
{
    return swap_bits(swap_bits(signs, 0x0000cccc, 14), 0x00aa00aa, 7);
}

/* Completes four bytes of 7 signs each. The eighth sign makes the number of negative ones even. */
static ALWAYS_INLINE uint32_t add_eighth_signs(uint32_t sevens)
{
    uint32_t parity = sevens ^ sevens >> 4;

    parity ^= parity >> 2;
    parity ^= parity >> 1;
    return sevens | (parity & EVERY_BYTE) << 7;
}

/* Gives a byte of its own to each of the four fields, of `bits` bits, at the low end of a word. */
static ALWAYS_INLINE uint32_t spread_fields(uint32_t word, unsigned bits)
{
    uint32_t bytes = 0;

    EACH (i, 4)
        bytes |= word << (8 - bits) * i & ((1U << bits) - 1) << 8 * i;
    return bytes;
}

/* Bytes 0 and 2 of one word, and then of another. */
static ALWAYS_INLINE uint32_t even_bytes(uint32_t first, uint32_t second)
{
    return swap_bits((first & 0x00ff00ff) | (second & 0x00ff00ff) << 8, 0x0000ff00, 8);
}

/* Sets row r's two subscales from the low two nibbles. */
static ALWAYS_INLINE void set_subscales(size_t r, uint32_t nibbles, struct step *step)
{
    step->subscales[0][r] = (int32_t)(nibbles & 15);
    step->subscales[1][r] = (int32_t)(nibbles >> 4 & 15);
}

/* | scale | for each step: 4 indexes, and a word of 4 x 7 signs under a 4-bit subscale | */
PER_CPU void decode_iq2_xxs(plane *block, size_t s, struct step *step)
{
    read_block_scales(block, s, 0, false, step);
    EACH_ROW (r) {
        uint32_t signs = bytes_at(block + 2 * s, r, 6);

        set_subscales(r, signs >> 28, step);
        step->words[0][r] = bytes_at(block + 2 * s, r, 2);
        step->words[1][r] = arrange_signs(add_eighth_signs(spread_fields(signs, 7)));
        step->words[2][r] = 0;
    }
}

/* | scale | 32 x 16 bits: a 9-bit index under 7 signs | 16 4-bit subscales | */
PER_CPU void decode_iq2_xs(plane *block, size_t s, struct step *step)
{
    read_block_scales(block, s, 0, false, step);
    EACH_ROW (r) {
        uint32_t first = bytes_at(block + 2 * s, r, 2), second = bytes_at(block + 2 * s, r, 6);
        uint32_t upper = even_bytes(first >> 8, second >> 8);

        set_subscales(r, bytes_at(block, r, 66 + s), step);
        step->words[0][r] = even_bytes(first, second);
        step->words[1][r] = arrange_signs(add_eighth_signs(fields(upper, 1, 7)));
        step->words[2][r] = fields(upper, 0, 1);
    }
}

/* | scale | 32 low bytes of indexes | 256 signs | 32 x 2 high bits | 16 4-bit subscales | */
PER_CPU void decode_iq2_s(plane *block, size_t s, struct step *step)
{
    read_block_scales(block, s, 0, false, step);
    EACH_ROW (r) {
        set_subscales(r, bytes_at(block, r, 74 + s), step);
        step->words[0][r] = bytes_at(block + s, r, 2);
        step->words[1][r] = arrange_signs(bytes_at(block + s, r, 34));
        step->words[2][r] = spread_fields(bytes_at(block, r, 66 + s), 2);
    }
}

/* | scale | 64 indexes | for each step: a word of 4 x 7 signs under a 4-bit subscale | */
PER_CPU void decode_iq3_xxs(plane *block, size_t s, struct step *step)
{
    read_block_scales(block, s, 0, false, step);
    EACH_ROW (r) {
        uint32_t signs = bytes_at(block + s, r, 66);

        set_subscales(r, signs >> 28, step);
        EACH (p, 2) {
            step->words[p][r] = bytes_at(block + 2 * s + p, r, 2);
            step->words[3 + p][r] = 0;
        }
        step->words[2][r] = arrange_signs(add_eighth_signs(spread_fields(signs, 7)));
    }
}

/* | scale | 64 low bytes of indexes | 64 high bits | 256 signs | 8 4-bit subscales | */
PER_CPU void decode_iq3_s(plane *block, size_t s, struct step *step)
{
    read_block_scales(block, s, 0, false, step);
    EACH_ROW (r) {
        set_subscales(r, bytes_at(block, r, 106) >> (uint32_t)(4 * s), step);
        EACH (p, 2) {
            step->words[p][r] = bytes_at(block + 2 * s + p, r, 2);
            step->words[3 + p][r] = spread_fields(bytes_at(block, r, 66 + s) >> 4 * p, 1);
        }
        step->words[2][r] = arrange_signs(bytes_at(block + s, r, 74));
    }
}
