#include "experts/storage/view.h"

#include <errno.h>
#include <unistd.h>

/* A system call costs about as much as copying this, so smaller gaps are read along. */
enum { GAP_BYTES = 4096 };

/* An area as the file has it: runs of wanted bytes, which are its rows or else its columns. */
struct lines {
    size_t count, length;
    size_t stride, pitch; /* from one to the next: in the file, and in memory */
    size_t spacing;       /* from one cell to the next, along a line */
};

static struct lines lines_of(const struct view *view, size_t rows, size_t cols)
{
    const struct storage_type *type = &storage_types[view->type];
    size_t spacing = view->cell_stride ? view->cell_stride : type->block_bytes;
    struct lines lines = {.count = rows, .stride = view->row_stride, .spacing = spacing};
    size_t cells = divide_up(cols, type->block_values);

    if (view_is_transposed(view)) {
        lines = (struct lines){.count = cols, .stride = spacing, .spacing = view->row_stride};
        cells = rows;
    }
    lines.length = (cells - 1) * lines.spacing + type->block_bytes;
    lines.pitch = lines.stride <= lines.length + GAP_BYTES
                      ? lines.stride
                      : round_up(lines.length, 2 * CACHE_LINE) + CACHE_LINE; /* on all cache sets */
    return lines;
}

size_t view_room(const struct view *view, size_t rows, size_t cols)
{
    struct lines lines = lines_of(view, rows, cols);
    size_t overrun = STEP * (view->cell_stride ? lines.spacing : sizeof(float)) + 4 * TURNED_WORDS;

    return round_up((round_up(lines.count, STEP) - 1) * lines.pitch + lines.length + overrun,
                    CACHE_LINE);
}

enum status view_read(const struct view *view, struct area area, uint8_t *room, struct cells *cells,
                      struct error *err)
{
    const struct lines lines = lines_of(view, area.rows, area.cols);
    const uint64_t at =
        area.top * view->row_stride +
        (view->cell_stride ? area.left * view->cell_stride : storage_bytes(view->type, area.left));

    *cells = view_is_transposed(view) ? (struct cells){room, lines.spacing, lines.pitch}
                                      : (struct cells){room, lines.pitch, lines.spacing};
    if (lines.pitch == lines.stride)
        return view_read_bytes(view, at, (lines.count - 1) * lines.stride + lines.length, room,
                               err);
    for (size_t i = 0; i < lines.count; i++)
        TRY(view_read_bytes(view, at + i * lines.stride, lines.length, room + i * lines.pitch,
                            err));
    return OK;
}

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
