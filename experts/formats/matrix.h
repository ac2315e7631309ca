/* matrix.h - a weight matrix, packed for the kernels. format.h draws the layout of a panel.
 *
 * The panels usually lie back to back. On a machine with several NUMA nodes they are divided into
 * shares, one in each node's memory, so only matrix_panel knows where a panel is. Shares decide who
 * reads a panel fastest, and never a result.
 */
#pragma once

#include "experts/formats/format.h"

/* Consecutive panels that lie back to back, up to the next share's first. It may be empty. */
struct share {
    size_t first_panel;
    uint8_t *panels;
};

struct matrix {
    enum format_id format;
    unsigned group;     /* inputs under one header: 32, 64, 128 or 256 */
    size_t rows, cols;  /* outputs and inputs, before padding; no rows means no matrix */
    size_t panel_bytes; /* a multiple of CACHE_LINE */

    /* The memory is borrowed, and aligned to CACHE_LINE. Only one of the two pointers is set. */
    uint8_t *panels;            /* matrix_bytes() in one piece */
    const struct share *shares; /* [share_count], in the order of the threads that read them */
    size_t share_count;
};

/* Describes a matrix and works out its sizes, but gives it no memory. group is only used if the
 * format has no group size of its own. */
struct matrix matrix_shape(enum format_id format, size_t rows, size_t cols, unsigned group);

/* The number of panels, with a partly filled last one counted. */
static inline size_t matrix_panels(const struct matrix *m)
{
    return divide_up(m->rows, PANEL_ROWS);
}

/* The number of shares, which is 1 for a matrix in one piece. */
static inline size_t matrix_shares(const struct matrix *m)
{
    return m->shares ? m->share_count : 1;
}

/* A share's first panel. Any share from matrix_shares on starts at the matrix's end. In one model,
 * matrices with as many panels are divided alike. */
static inline size_t matrix_share_start(const struct matrix *m, size_t share)
{
    if (share >= matrix_shares(m))
        return matrix_panels(m);
    return m->shares ? m->shares[share].first_panel : 0;
}

/* The address of a panel. */
static inline uint8_t *matrix_panel(const struct matrix *m, size_t panel)
{
    if (!m->shares)
        return m->panels + panel * m->panel_bytes;

    const struct share *share = m->shares + m->share_count - 1;
    while (share->first_panel > panel)
        share--;
    return share->panels + (panel - share->first_panel) * m->panel_bytes;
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

/* A matrix that borrows some rows of another, from the start of a panel on. It keeps its list of
 * shares in `shares`, which has room for m->share_count. */
struct matrix matrix_slice(const struct matrix *m, size_t first_panel, size_t rows,
                           struct share *shares);
