/* view.h - reading part of a tensor from its file, whatever its strides.
 *
 * Files are read, not mapped: they add nothing to the resident memory, and one that shrinks or
 * fails meanwhile gives an error instead of a signal. Any thread may read at any time.
 */
#pragma once

#include "base/error.h"
#include "experts/storage/stored.h"

/* The bytes that lie at this distance from element [0][0]. */
MUST_CHECK enum status view_read_bytes(const struct view *view, uint64_t at, size_t bytes,
                                       void *out, struct error *err);

/* The first cols values of some rows, which arrive back to back and in the view's own type. */
MUST_CHECK enum status view_read_rows(const struct view *view, size_t first_row, size_t rows,
                                      size_t cols, void *out, struct error *err);

/* Whether columns lie together and rows do not, so that many rows are best read at once. */
static inline bool view_is_transposed(const struct view *view)
{
    return view->cell_stride > view->row_stride;
}
