/* grid_gather.h - int_step.h's grid_decode, with a load from the grid for each entry of each row.
 *
 * The including file gives gather(table, indexes, half). It loads one word of the table for each
 * 32-bit lane, whose low (half is 0) or high (1) 16 bits are the index.
 */
#pragma once

#include "experts/kernels/grid_step.h"

/* Looks up the four entries that one plane of indexes names, as struct grid's words. */
static ALWAYS_INLINE void gather_entries(const struct format *f, const struct step_cursor *at,
                                         size_t plane, size_t v, vu32 entries[4])
{
    const struct codebook *book = format_codebook(f);
    vu32 low = load_low_indexes(at, plane, v), high = {0};

    UNROLL
    for (size_t bit = 0; bit < codebook_high_bits(book); bit++)
        high |= (load_high_bits(f, at, plane, bit, v) >> cursor_place(at) & 0x01010101) << bit;

    const vu16 indexes[2] = {((vu16)low & 0xff) | (vu16)high << 8,
                             (vu16)low >> 8 | ((vu16)high & 0xff00)};
    UNROLL
    for (size_t e = 0; e < 4; e++)
        entries[e] = gather(book->grid->words, indexes[e % 2], e / 2);
}

static ALWAYS_INLINE void grid_decode(const struct format *f, const struct step_cursor *at,
                                      size_t v, vu32 weights[QUADS])
{
    const struct codebook *book = format_codebook(f);
    const struct codes codes = {book->level_bits, (1U << book->level_bits) / 2};
    vu32 entries[QUADS], signs = load_signs(f, at, v);

    UNROLL
    for (size_t plane = 0; plane < codebook_index_planes(book); plane++)
        gather_entries(f, at, plane, v, entries + 4 * plane);
    UNROLL
    for (size_t q = 0; q < QUADS; q++) {
        vu32 nibbles;

        if (book->entry_weights == 8) /* two quads get their signs at once */
            nibbles =
                (entries[q / 2] | (signs << (3 - q / 2) & 0x88888888)) >> q % 2 * 4 & 0x0f0f0f0f;
        else
            nibbles =
                entries[q] | ((q % 2 ? signs >> (1 + q / 2) : signs << (3 - q / 2)) & 0x08080808);
        weights[q] = int_weights(codes, lookup(book->levels, nibbles));
    }
}
