/* grid_gather.h - int_step.h's grid_decode, with a load from the grid for each entry of each row.
 *
 * The including file gives gather(pairs, indexes, byte, second). For each lane, it takes that byte
 * of the lane's word in `indexes`, and loads the first word of the pair that the byte picks. If
 * `second` is not NULL, its negative lanes get the pair's second word instead.
 */
#pragma once

#include "experts/kernels/grid_step.h"

/* Looks up the four entries that one plane of indexes names, as struct grid's words. The loads
 * depend only on bytes that are in memory already: moving whole indexes from a vector to scalar
 * registers would take longer than choosing among the candidates afterwards. */
static ALWAYS_INLINE void gather_entries(const struct format *f, const struct step_cursor *at,
                                         size_t plane, size_t v, vu32 entries[4])
{
    const struct codebook *book = format_codebook(f);
    const size_t high_bits = codebook_high_bits(book);
    vu32 high[2] = {0}; /* bits 8 and 9 of each index, at the top of its byte */

    UNROLL
    for (size_t bit = 0; bit < high_bits; bit++)
        high[bit] = load_high_bits(f, at, plane, bit, v) << (7 - cursor_place(at));
    UNROLL
    for (size_t e = 0; e < 4; e++) {
        vi32 second = (vi32)(high[0] << (24 - 8 * e));

        entries[e] = gather(book->grid->words, plane_at(at->step, 4, plane, v), e,
                            high_bits ? &second : NULL);
        if (high_bits == 2)
            entries[e] = entries[e] >> (high[1] >> (8 * e + 6) & 2) & 0x33333333;
    }
}

/* The 4-bit codes of quad q: its magnitudes' codes, from the step's entries, under their signs. */
static ALWAYS_INLINE vu32 signed_codes(const struct codebook *book, const vu32 *entries, vu32 signs,
                                       size_t q)
{
    if (book->entry_weights ==
        8) /* the compiler shares the first half with the entry's other quad */
        return (entries[q / 2] | (signs << (3 - q / 2) & 0x88888888)) >> q % 2 * 4 & 0x0f0f0f0f;
    return entries[q] | ((q % 2 ? signs >> (1 + q / 2) : signs << (3 - q / 2)) & 0x08080808);
}

/* Decodes the weights of the cursor's step, for INT_WIDTH vectors of rows from first_vector on.
 * They come out as int_weights gives them, signed by the step's signs but not yet scaled. */
static ALWAYS_INLINE void grid_decode(const struct format *f, const struct step_cursor *at,
                                      size_t first_vector, vu32 weights[QUADS][INT_WIDTH])
{
    const struct codebook *book = format_codebook(f);
    const struct codes codes = {book->level_bits, (1U << book->level_bits) / 2};
    const vu32 levels = int_weights(codes, load_table(book->levels));

    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++) {
        vu32 entries[QUADS], signs = load_signs(f, at, first_vector + v);

        UNROLL
        for (size_t plane = 0; plane < codebook_index_planes(book); plane++)
            gather_entries(f, at, plane, first_vector + v, entries + 4 * plane);
        UNROLL
        for (size_t q = 0; q < QUADS; q++)
            weights[q][v] = lookup(levels, signed_codes(book, entries, signs, q));
    }
}
