#include "experts/storage/view.h"

#include <errno.h>
#include <unistd.h>

/* A system call costs about as much as copying this many bytes. So where the gaps between lines are
 * smaller, one call reads the lines and the gaps. */
enum { GAP_BYTES = 4096 };

/* An area as it lies in the file. A line is a run of wanted bytes: a row, or a column if the view
 * is transposed. */
struct lines {
    size_t count, length;
    size_t stride, pitch; /* from one to the next: in the file, and in memory */
    size_t spacing;       /* from one cell to the next, along a line */
};

/* Works out how an area of rows x cols values lies in the file, and how it will lie in memory. */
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
    lines.pitch =
        lines.stride <= lines.length + GAP_BYTES
            ? lines.stride
            : round_up(lines.length, 2 * CACHE_LINE) + CACHE_LINE; /* spreads over cache sets */
    return lines;
}

size_t view_room(const struct view *view, size_t rows, size_t cols)
{
    struct lines lines = lines_of(view, rows, cols);
    size_t overrun =
        STEP * (view->cell_stride ? lines.spacing : sizeof(float)) + 4 * TRANSPOSED_WORDS;

    return round_up((round_up(lines.count, STEP) - 1) * lines.pitch + lines.length + overrun,
                    CACHE_LINE);
}

/* Whether any sample of 32 bytes is all zeros. There is one at each end, and one every 4,160 bytes.
 * That distance keeps the samples from falling on the same columns of every row. */
static bool has_zeros(const uint8_t *bytes, size_t size)
{
    enum { DISTANCE = 4096 + 64 };
    static const uint8_t zeros[32];

    if (size < sizeof zeros)
        return memcmp(bytes, zeros, size) == 0;
    for (size_t at = 0; at + sizeof zeros < size; at += DISTANCE)
        if (memcmp(bytes + at, zeros, sizeof zeros) == 0)
            return true;
    return memcmp(bytes + size - sizeof zeros, zeros, sizeof zeros) == 0;
}

enum status view_read(const struct view *view, struct area area, uint8_t *room, struct cells *cells,
                      bool *met_zeros, struct error *err)
{
    const struct lines lines = lines_of(view, area.rows, area.cols);
    const uint64_t at =
        area.top * view->row_stride +
        (view->cell_stride ? area.left * view->cell_stride : storage_bytes(view->type, area.left));

    *cells = view_is_transposed(view) ? (struct cells){room, lines.spacing, lines.pitch}
                                      : (struct cells){room, lines.pitch, lines.spacing};
    const bool at_once = lines.pitch == lines.stride;
    const size_t bytes = lines.length + (at_once ? (lines.count - 1) * lines.stride : 0);
    for (size_t i = 0; i < (at_once ? 1 : lines.count); i++, room += lines.pitch) {
        TRY(view_read_bytes(view, at + i * lines.stride, bytes, room, err));
        *met_zeros = *met_zeros || has_zeros(room, bytes);
    }
    return OK;
}

enum status view_read_bytes(const struct view *view, uint64_t at, size_t bytes, void *out,
                            struct error *err)
{
    if (view->memory) {
        memcpy(out, view->memory + view->offset + at, bytes);
        return OK;
    }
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
