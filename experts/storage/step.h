/* step.h - the unit of loading: 32 consecutive weights of each of a panel's 32 rows, decoded, with
 * a row in each vector lane.
 *
 * Packed weights keep a row in each lane too (format.h). So a file's rows are transposed into
 * planes first. All later code is written for one row, inside EACH_ROW, and the compiler vectorizes
 * it across the rows.
 */
#pragma once

#include "base/per_cpu.h"
#include "experts/formats/format.h"

#if defined(__clang__)
#define INDEPENDENT /* Clang needs no hint, and would warn where it cannot vectorize */
#else
#define INDEPENDENT _Pragma("omp simd")
#endif

/* A loop inside EACH_ROW must be an EACH, which is unrolled, or the rows are not vectorized. */
// NOLINTBEGIN(bugprone-macro-parentheses): they declare their first argument
#define EACH_ROW(r) INDEPENDENT for (size_t r = 0; r < PANEL_ROWS; r++)
#define EACH(i, count) \
    UNROLL             \
    for (unsigned i = 0; i < (count); i++)
// NOLINTEND(bugprone-macro-parentheses)

typedef uint32_t plane[PANEL_ROWS];

struct step {
    /* A row's values, as many to a word as fit. Codes take a byte each, and so QUADS words.
     * A format with a grid has its packed planes here (codebook.h). As many more planes as it has
     * of indexes follow them, with each index's high bits in the low bits of its byte. */
    _Alignas(CACHE_LINE) union {
        plane words[STEP];
        float floats[STEP][PANEL_ROWS];
        uint16_t halves[2 * STEP * PANEL_ROWS];
    };

    /* Only quantized formats set these. Every step of a group has the same scale and min, which the
     * format's types can hold exactly. */
    float scale[PANEL_ROWS], min[PANEL_ROWS];
    int32_t subscales[4][PANEL_ROWS]; /* as stored: the format's subscales, and then its submins */
};

static ALWAYS_INLINE void planes_copy(plane *to, plane const *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        EACH_ROW (r)
            to[i][r] = from[i][r];
}
