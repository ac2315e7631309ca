#include "experts/storage/narrow.h"

#include "experts/storage/step.h"

/* Whether each f32 in count planes has a low half of zeros. */
static bool all_bf16(plane const *planes, size_t count)
{
    uint32_t any = 0;

    for (size_t i = 0; i < count; i++)
        for (size_t r = 0; r < PANEL_ROWS; r++)
            any |= planes[i][r];
    return (any & 0xffff) == 0;
}

/* Neither format has headers, so a matrix is just its planes, and each two of f32 become one. */
void narrow_if_exact(struct matrix *m)
{
    plane *planes = (void *)m->panels;
    const size_t count = matrix_bytes(m) / sizeof *planes;

    if (count == 0 || !all_bf16(planes, count))
        return;
    for (size_t i = 0; i < count / 2; i++)
        EACH_ROW (r)
            planes[i][r] = planes[2 * i][r] >> 16 | planes[2 * i + 1][r];
    *m = matrix_shape(FORMAT_BF16, m->rows, m->cols, 0);
    m->panels = (void *)planes;
}
