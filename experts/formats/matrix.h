/* matrix.h - a weight matrix, packed for the kernels. format.h draws the layout. */
#pragma once

#include "experts/formats/format.h"

struct matrix {
    enum format_id format;
    unsigned group;     /* inputs under one header: 32, 64, 128 or 256 */
    size_t rows, cols;  /* outputs and inputs, before padding; no rows means no matrix */
    size_t panel_bytes; /* a multiple of CACHE_LINE */
    uint8_t *panels;    /* borrowed: matrix_bytes() of memory, aligned to CACHE_LINE */
};

/* Describes a matrix and works out its sizes, but gives it no memory. group is only used if the
 * format has no group size of its own. */
struct matrix matrix_shape(enum format_id format, size_t rows, size_t cols, unsigned group);

/* The number of panels, with a partly filled last one counted. */
static inline size_t matrix_panels(const struct matrix *m)
{
    return divide_up(m->rows, PANEL_ROWS);
}

/* The number of steps in each panel, with a partly filled last one counted. */
static inline size_t matrix_steps(const struct matrix *m)
{
    return divide_up(m->cols, STEP);
}

/* The size of all the packed panels, with their padding, but without any bf12 spills. */
static inline size_t matrix_bytes(const struct matrix *m)
{
    return matrix_panels(m) * m->panel_bytes;
}

/* The bytes that a panel's first `steps` steps take, with their groups' headers. That is where the
 * next step, or its header, begins. */
static inline size_t matrix_step_offset(const struct matrix *m, size_t steps)
{
    const struct format *f = &formats[m->format];
    size_t groups = (steps * STEP + m->group - 1) >> __builtin_ctz(m->group);

    return groups * format_header_bytes(f) + steps * format_step_bytes(f);
}
