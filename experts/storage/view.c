#include "experts/storage/view.h"

#include <assert.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

/* A line is a run of wanted bytes: a row, or part of a transposed view's column. A system call
 * costs about as much as copying LINE_BYTES, so lines that close are read with their gaps. */
enum { LINES = 32, LINE_BYTES = 4096 + CACHE_LINE };

struct lines {
    size_t pitch; /* from one line to the next */
    uint8_t bytes[LINES * LINE_BYTES];
};

enum status view_read_bytes(const struct view *view, uint64_t at, size_t bytes, void *out,
                            struct error *err)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(view->fd, (char *)out + done, bytes - done, (off_t)(view->offset + at + done));

        if (got > 0)
            done += (size_t)got;
        else if (got == 0)
            return fail(err, ERR_INVALID,
                        "%s: the file ends inside tensor %s; did it change while loading?",
                        view->path, view->name);
        else if (errno != EINTR)
            return fail(err, ERR_SYSTEM, "%s: cannot read tensor %s: %s", view->path, view->name,
                        strerror(errno));
    }
    return OK;
}

static enum status read_lines(const struct view *view, uint64_t at, uint64_t stride, size_t count,
                              size_t length, struct lines *lines, struct error *err)
{
    assert(count <= LINES && length <= LINE_BYTES);
    lines->pitch = min_size(stride, LINE_BYTES);
    if (stride <= LINE_BYTES)
        return view_read_bytes(view, at, (count - 1) * stride + length, lines->bytes, err);
    for (size_t i = 0; i < count; i++)
        TRY(view_read_bytes(view, at + i * stride, length, lines->bytes + i * LINE_BYTES, err));
    return OK;
}

/* Rows that are each in one piece. */
static enum status read_whole_rows(const struct view *view, uint64_t at, size_t rows,
                                   size_t row_bytes, uint8_t *out, struct error *err)
{
    const uint64_t stride = view->row_stride;
    struct lines lines;

    if (stride == row_bytes)
        return view_read_bytes(view, at, rows * row_bytes, out, err);
    if (max_size(stride, row_bytes) > LINE_BYTES) {
        for (size_t r = 0; r < rows; r++)
            TRY(view_read_bytes(view, at + r * stride, row_bytes, out + r * row_bytes, err));
        return OK;
    }
    for (size_t r = 0; r < rows; r++) {
        if (r % LINES == 0)
            TRY(read_lines(view, at + r * stride, stride, min_size(LINES, rows - r), row_bytes,
                           &lines, err));
        memcpy(out + r * row_bytes, lines.bytes + r % LINES * lines.pitch, row_bytes);
    }
    return OK;
}

/* Takes one cell from each line. Pass size as a constant. */
static ALWAYS_INLINE void gather(const uint8_t *cell, size_t pitch, size_t count, size_t size,
                                 uint8_t *out)
{
#pragma GCC unroll 8
    for (size_t i = 0; i < count; i++)
        memcpy(out + i * size, cell + i * pitch, size);
}

/* Turns a square of 16-bit cells. Interleaving eight lines is what compilers make shuffles of. */
static void turn_square(const uint8_t *cell, size_t pitch, size_t row_bytes, uint8_t *out)
{
    enum { WAYS = 8 };
    uint16_t mixed[LINES / WAYS][LINES * WAYS];

    for (size_t g = 0; g < LINES / WAYS; g++, cell += WAYS * pitch) {
#pragma omp simd
        for (size_t r = 0; r < LINES; r++) {
#pragma GCC unroll 8
            for (size_t i = 0; i < WAYS; i++)
                memcpy(&mixed[g][r * WAYS + i], cell + i * pitch + 2 * r, 2);
        }
    }
    for (size_t r = 0; r < LINES; r++)
        gather((const uint8_t *)&mixed[0][r * WAYS], sizeof *mixed, LINES / WAYS,
               WAYS * sizeof(uint16_t), out + r * row_bytes);
}

/* Rows whose cells lie apart, and so few of them that a column's share fits a line. */
static enum status read_columns(const struct view *view, uint64_t at, size_t rows, size_t cols,
                                uint8_t *out, struct error *err)
{
    const size_t size = storage_bytes(view->type, 1);
    struct lines lines;

    for (size_t c = 0; c < cols; c += LINES) {
        size_t count = min_size(LINES, cols - c), r = 0;
        bool squares = count == LINES && size == 2 && view->row_stride == size;

        TRY(read_lines(view, at + c * view->cell_stride, view->cell_stride, count,
                       (rows - 1) * view->row_stride + size, &lines, err));
        for (; squares && r + LINES <= rows; r += LINES)
            turn_square(lines.bytes + r * size, lines.pitch, cols * size,
                        out + (r * cols + c) * size);
        for (; r < rows; r++) {
            const uint8_t *cell = lines.bytes + r * view->row_stride;
            uint8_t *to = out + (r * cols + c) * size;

            if (size == 1)
                gather(cell, lines.pitch, count, 1, to);
            else if (size == 2)
                gather(cell, lines.pitch, count, 2, to);
            else
                gather(cell, lines.pitch, count, 4, to);
        }
    }
    return OK;
}

enum status view_read_rows(const struct view *view, size_t first_row, size_t rows, size_t cols,
                           void *out, struct error *err)
{
    const uint64_t stride = view->row_stride;
    const size_t row_bytes = storage_bytes(view->type, cols);

    if (!view->cell_stride)
        return read_whole_rows(view, first_row * stride, rows, row_bytes, out, err);

    assert(storage_types[view->type].block_values == 1);
    size_t band = view_is_transposed(view) && stride ? max_size(LINE_BYTES / stride, 1) : 1;
    for (size_t r = 0; r < rows; r += band)
        TRY(read_columns(view, (first_row + r) * stride, min_size(band, rows - r), cols,
                         (uint8_t *)out + r * row_bytes, err));
    return OK;
}
