#include "experts/storage/narrow.h"

#include "experts/storage/step.h"

/* The planes of one of a matrix's shares. Neither format has headers, so a share is only planes. */
static plane *planes_of(const struct matrix *m, size_t share, size_t *count)
{
    const size_t first = matrix_share_start(m, share);

    *count = (matrix_share_start(m, share + 1) - first) * m->panel_bytes / sizeof(plane);
    return (void *)matrix_panel(m, first);
}

/* Whether each f32 of a matrix has a low half of zeros. */
static bool all_bf16(const struct matrix *m)
{
    uint32_t any = 0;

    for (size_t share = 0, count; share < matrix_shares(m); share++) {
        plane *planes = planes_of(m, share, &count);
        for (size_t i = 0; i < count; i++)
            for (size_t r = 0; r < PANEL_ROWS; r++)
                any |= planes[i][r];
    }
    return (any & 0xffff) == 0;
}

/* Each two planes of f32 become one, and every share keeps its address. */
void narrow_if_exact(struct matrix *m)
{
    if (m->rows == 0 || !all_bf16(m))
        return;
    for (size_t share = 0, count; share < matrix_shares(m); share++) {
        plane *planes = planes_of(m, share, &count);
        for (size_t i = 0; i < count / 2; i++)
            EACH_ROW (r)
                planes[i][r] = planes[2 * i][r] >> 16 | planes[2 * i + 1][r];
    }
    m->format = FORMAT_BF16;
    m->panel_bytes /= 2;
}
