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
