/* fields.h - reads the fields of a file's blocks, once those have been transposed into planes. */
#pragma once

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

/* For a block of eight steps, reads the f16 scale at byte `at`, and the negated min after it if
 * there is one. Only step 0 does that, and the later steps keep what it has set. */
static ALWAYS_INLINE void read_block_scales(plane *block, size_t s, size_t at, bool has_min,
                                            struct step *step)
{
    if (s != 0)
        return;
    EACH_ROW (r) {
        uint32_t halves = bytes_at(block, r, at);

        step->scale[r] = low_f16(halves);
        step->min[r] = has_min ? -low_f16(halves >> 16) : 0;
    }
}
