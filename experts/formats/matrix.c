#include "experts/formats/matrix.h"

#include <assert.h>

#include "experts/formats/bf12.h"

struct matrix matrix_shape(enum format_id format, size_t rows, size_t cols, unsigned group)
{
    const struct format *f = &formats[format];
    struct matrix m = {
        .format = format, .group = f->group ? f->group : group, .rows = rows, .cols = cols};

    assert(m.group >= STEP && MAX_GROUP % m.group == 0);
    m.panel_bytes = round_up(matrix_step_offset(&m, matrix_steps(&m)), CACHE_LINE);
    return m;
}

void matrix_release(const struct matrix *m)
{
    for (size_t panel = 0; m->format == FORMAT_BF12 && panel < matrix_panels(m); panel++)
        bf12_release(m->panels + panel * m->panel_bytes, matrix_steps(m));
}
