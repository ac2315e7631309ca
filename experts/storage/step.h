/* step.h - the unit of loading: STEP inputs of a panel's rows, with a row in each vector lane.
 *
 * That is how format.h keeps weights. So a file's rows are turned into planes first, and all that
 * follows is plain arithmetic on one row, which the compiler widens to a plane.
 */
#pragma once

#include "base/per_cpu.h"
#include "experts/formats/format.h"

#if defined(__clang__)
#define INDEPENDENT /* it finds that out, and would warn of each loop that it cannot widen */
#else
#define INDEPENDENT _Pragma("omp simd")
#endif

/* A loop inside EACH_ROW must be an EACH, which is unrolled, or the rows are not widened. */
// NOLINTBEGIN(bugprone-macro-parentheses): they declare their first argument
#define EACH_ROW(r) INDEPENDENT for (size_t r = 0; r < PANEL_ROWS; r++)
#define EACH(i, count) \
    UNROLL             \
    for (unsigned i = 0; i < (count); i++)
// NOLINTEND(bugprone-macro-parentheses)

typedef uint32_t plane[PANEL_ROWS];

struct step {
    /* A row's values, as many to a word as fit. Codes take a byte each, and so QUADS words. */
    _Alignas(CACHE_LINE) union {
        plane words[STEP];
        float floats[STEP][PANEL_ROWS];
        uint16_t halves[2 * STEP * PANEL_ROWS];
    };

    /* Only with codes. scale and min repeat through a group, and fit the format's types exactly. */
    float scale[PANEL_ROWS], min[PANEL_ROWS];
    int32_t subscales[2][PANEL_ROWS]; /* where the format has one, the second is the submin */
};

static ALWAYS_INLINE void planes_copy(plane *to, plane const *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        EACH_ROW (r)
            to[i][r] = from[i][r];
}
