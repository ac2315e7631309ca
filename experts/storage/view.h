/* view.h - a two-dimensional array in an open file or in memory, and reading part of it.
 *
 * Files are read, not mapped: they add nothing to the resident memory, and one that shrinks or
 * fails meanwhile gives an error instead of a signal. Any thread may read at any time.
 */
#pragma once

#include "base/error.h"
#include "experts/storage/cells.h"
#include "experts/storage/types.h"

/* Where an array's elements lie. Its maker has checked that all are inside the file. */
struct view {
    const char *path, *name; /* of the file and the tensor; no name means no tensor */
    int fd;
    enum storage type;
    uint64_t offset;       /* of element [0][0] */
    uint64_t row_stride;   /* bytes from one row to the next */
    uint64_t cell_stride;  /* bytes from one column to the next; 0 if rows are contiguous */
    const uint8_t *memory; /* if not NULL, it takes the place of the file, and fd is not used */
};

/* A rectangle of a matrix. Column `left` is the start of a block. */
struct area {
    size_t top, rows, left, cols;
};

/* Whether the file holds the array column by column. */
static inline bool view_is_transposed(const struct view *view)
{
    return view->cell_stride > view->row_stride;
}

/* The memory for reading an area of this size or less; a multiple of CACHE_LINE. It includes what
 * the functions of cells.h read past the area's edges. */
size_t view_room(const struct view *view, size_t rows, size_t cols);

/* Reads an area into room, where it lies the same way round as in the file, and sets cells to
 * describe it there. Sets met_zeros, and never clears it, if the area may hold part of a long run
 * of zero bytes; gaps.h says why those matter. */
MUST_CHECK enum status view_read(const struct view *view, struct area area, uint8_t *room,
                                 struct cells *cells, bool *met_zeros, struct error *err);

/* Reads raw bytes from the view's file or memory, starting `at` bytes after element [0][0]. Fails,
 * naming the tensor, if the file ends first or cannot be read. */
MUST_CHECK enum status view_read_bytes(const struct view *view, uint64_t at, size_t bytes,
                                       void *out, struct error *err);
