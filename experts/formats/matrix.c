#include "experts/formats/matrix.h"

#include <assert.h>

struct matrix matrix_shape(enum format_id format, size_t rows, size_t cols, unsigned group)
{
    const struct format *f = &formats[format];
    struct matrix m = {
        .format = format, .group = f->group ? f->group : group, .rows = rows, .cols = cols};

    assert(m.group >= STEP && MAX_GROUP % m.group == 0);
    m.panel_bytes = round_up(matrix_step_offset(&m, matrix_steps(&m)), CACHE_LINE);
    return m;
}

struct matrix matrix_slice(const struct matrix *m, size_t first_panel, size_t rows,
                           struct share *shares)
{
    struct matrix slice = matrix_shape(m->format, rows, m->cols, m->group);
    const size_t end = first_panel + matrix_panels(&slice);

    if (!m->shares) {
        slice.panels = matrix_panel(m, first_panel);
        return slice;
    }
    slice.shares = shares;
    for (size_t share = 0; share < m->share_count; share++) {
        const size_t from = max_size(matrix_share_start(m, share), first_panel);
        if (from < min_size(matrix_share_start(m, share + 1), end))
            shares[slice.share_count++] = (struct share){from - first_panel, matrix_panel(m, from)};
    }
    return slice;
}
