#include "experts/load/gaps.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "experts/storage/words.h"

/* All are in bytes. */
enum {
    LEAST_BROKEN = 64 << 10,    /* so many zeros are a gap if they begin or end inside a row */
    LEAST_WHOLE_ROWS = 1 << 20, /* so many are a gap even in whole rows, unless those were pruned */
    NEIGHBOURHOOD = 64 << 10,   /* read beside some zeros, to see how sparse the matrix is */
    LEAST_OVERHANG = 4 << 10,   /* so many zeros beyond a matrix are more than the file's padding */
};

/* Bytes of a file, from begin up to end. */
struct range {
    uint64_t begin, end;
};

/* The bytes of a file in which a matrix's values, or its scales, lie. */
struct extent {
    struct range range;
    const struct view *view;
    uint64_t line_bytes; /* of a row; of a column, if the file has the matrix transposed */
    const struct placement *placement;
};

/* The extents of a loaded model that lie in one file. */
struct file_weights {
    const struct checkpoint *checkpoint;
    const struct layout *layout;
    const struct extent *first, *end; /* sorted by offset */
};

/* A whole run of zero bytes: on each side is a byte that is not zero, or an end of the file. */
struct zeros {
    struct range range;
    bool reach_file_end;
};

/* Reading ------------------------------------------------------------------------------------ */

/* Reads up to size bytes at offset, and returns their number. An error counts as 0 bytes: the
 * loader has read the file already, so a failure now only ends the search. */
static size_t read_at(int fd, uint64_t offset, uint8_t *bytes, size_t size)
{
    ssize_t got = pread(fd, bytes, size, (off_t)offset);

    return got > 0 ? (size_t)got : 0;
}

/* The run of zeros that touches this offset. It is empty if neither the byte at the offset nor the
 * byte before it is zero. */
static struct zeros zeros_around(int fd, uint64_t offset)
{
    uint8_t bytes[NEIGHBOURHOOD];
    struct zeros zeros = {.range = {offset, offset}};

    for (size_t size = CACHE_LINE;; size = sizeof bytes) {
        size_t got = read_at(fd, zeros.range.end, bytes, size), count = 0;
        while (count < got && bytes[count] == 0)
            count++;
        zeros.range.end += count;
        zeros.reach_file_end = count == got;
        if (count < size)
            break;
    }
    for (size_t size = CACHE_LINE;; size = sizeof bytes) {
        size_t wanted = min_size(size, zeros.range.begin), count = 0;
        size_t got = read_at(fd, zeros.range.begin - wanted, bytes, wanted);
        while (count < got && bytes[got - 1 - count] == 0)
            count++;
        zeros.range.begin -= count;
        if (count < size)
            return zeros;
    }
}

/* The length of the longest run of zero bytes in a range of at most NEIGHBOURHOOD bytes. */
static size_t longest_zeros(int fd, struct range range)
{
    uint8_t bytes[NEIGHBOURHOOD];
    size_t got = read_at(fd, range.begin, bytes, range.end - range.begin), longest = 0;

    for (size_t i = 0, count = 0; i < got; i++) {
        count = bytes[i] ? 0 : count + 1;
        longest = max_size(longest, count);
    }
    return longest;
}

/* Judging ------------------------------------------------------------------------------------ */

static uint64_t length_of(struct range range)
{
    return range.end - range.begin;
}

static bool overlap(struct range a, struct range b)
{
    return a.begin < b.end && b.begin < a.end;
}

/* The bytes of the file from the first to the last value of a view of rows x cols. */
static struct extent extent_of(const struct placement *placement, const struct view *view,
                               size_t rows, size_t cols)
{
    uint64_t line_bytes = max_size(max_size(view->row_stride, view->cell_stride), 1);
    uint64_t last_cell = view->cell_stride ? (cols - 1) * view->cell_stride : 0;
    uint64_t bytes = (rows - 1) * view->row_stride + last_cell +
                     storage_bytes(view->type, view->cell_stride ? 1 : cols);

    return (struct extent){{view->offset, view->offset + bytes}, view, line_bytes, placement};
}

/* The bytes of the file that hold a matrix's values, or the words into which they are packed. */
static struct extent values_extent(const struct placement *placement)
{
    const struct stored *from = placement->from;
    struct area area = {0, from->rows, 0, from->cols};

    if (!from->packing)
        return extent_of(placement, &from->values, area.rows, area.cols);
    struct view words = words_view(from);
    area = words_area(from, area);
    struct extent extent = extent_of(placement, &words, area.rows, area.cols);
    extent.view = &from->values;
    return extent;
}

/* Where a run of zeros begins or ends, relative to one matrix. Later values are more suspect. */
enum edge { EDGE_OUTSIDE, EDGE_BETWEEN_ROWS, EDGE_INSIDE_A_ROW };

/* Classifies the offset at which a run of zeros begins (or ends, if begins is false). Sparse
 * weights often have zeros of their own at the end of a row. So the edge counts as inside a row
 * only if the run takes over twice as much of that row as any run in the weights beside it. */
static enum edge edge_at(const struct extent *extent, uint64_t offset, bool begins)
{
    struct range own = extent->range;

    if (offset <= own.begin || offset >= own.end)
        return EDGE_OUTSIDE;
    uint64_t row_begin = offset - (offset - own.begin) % extent->line_bytes;
    uint64_t row_end = row_begin == offset ? offset : row_begin + extent->line_bytes;
    uint64_t taken = begins ? min_size(row_end, own.end) - offset : offset - row_begin;
    struct range beside =
        begins ? (struct range){offset - min_size(offset - own.begin, NEIGHBOURHOOD), offset}
               : (struct range){offset, min_size(offset + NEIGHBOURHOOD, own.end)};

    if (taken > 2 * longest_zeros(extent->view->fd, beside) + 16)
        return EDGE_INSIDE_A_ROW;
    return (begins ? row_end >= own.end : row_begin == own.begin) ? EDGE_OUTSIDE
                                                                  : EDGE_BETWEEN_ROWS;
}

/* Whether the placement is the expert's gate, up or down matrix. */
static bool belongs_to(const struct placement *placement, const struct stored_expert *expert)
{
    return placement->from == &expert->gate.matrix || placement->from == &expert->up.matrix ||
           placement->from == &expert->down.matrix;
}

/* The expert whose matrix this placement is, or NULL for a router or a vector. */
static const struct stored_expert *owner_of(const struct checkpoint *checkpoint,
                                            const struct placement *placement)
{
    for (size_t i = 0; i < checkpoint->layer_count; i++) {
        const struct stored_layer *layer = &checkpoint->layers[i];
        for (size_t e = 0; e <= layer->rule.experts; e++) {
            const struct stored_expert *expert =
                e < layer->rule.experts ? &layer->experts[e] : &layer->shared;
            if (belongs_to(placement, expert))
                return expert;
        }
    }
    return NULL;
}

/* Whether the expert that owns the extent has zeros in another matrix too, one that the range does
 * not touch. Pruning a hidden unit leaves zeros in several of its expert's matrices; a gap does
 * not. */
static bool is_pruned(struct file_weights file, const struct extent *extent, struct range range)
{
    const struct stored_expert *expert = owner_of(file.checkpoint, extent->placement);
    const struct layout *layout = file.layout;

    for (size_t i = 0; expert && i < layout->count; i++) {
        const struct placement *other = &layout->placements[i];
        const struct stored *from = other->from;
        if (belongs_to(other, expert) && other->notes.met_zeros &&
            (from->values.fd != extent->view->fd || !overlap(values_extent(other).range, range)))
            return true;
    }
    return false;
}

/* Judges one run of zeros. Returns an extent that it damages if it is a gap, or NULL if the zeros
 * are the model's own. A run is a gap if it is long and begins or ends inside a row, if it takes
 * LEAST_WHOLE_ROWS of a matrix that was not pruned, or if it runs far past the weights or over all
 * of them. */
static const struct extent *find_damage(struct file_weights file, struct zeros zeros)
{
    const struct extent *touched = NULL;
    struct range range = zeros.range, weights = {0};
    bool covers_all = true;

    for (const struct extent *extent = file.first; extent < file.end; extent++) {
        covers_all &= range.begin <= extent->range.begin && extent->range.end <= range.end;
        if (!overlap(extent->range, range))
            continue;
        weights = (struct range){touched ? weights.begin : extent->range.begin,
                                 max_size(weights.end, extent->range.end)};
        touched = touched ? touched : extent;
        if (length_of(range) < LEAST_BROKEN)
            continue;
        enum edge edge =
            max_size(edge_at(extent, range.begin, true), edge_at(extent, range.end, false));
        if (edge == EDGE_INSIDE_A_ROW ||
            (edge == EDGE_BETWEEN_ROWS && length_of(range) >= LEAST_WHOLE_ROWS &&
             !is_pruned(file, extent, range)))
            return extent;
    }

    /* No matrix is cut suspiciously, but the zeros may cover whole matrices. A dead expert does
     * that too. It is a gap only if it covers all the file's weights up to the file's end, or if it
     * also runs into the other tensors on both sides. */
    bool overhang_before = range.begin + LEAST_OVERHANG <= weights.begin;
    bool overhang_after = zeros.reach_file_end || range.end >= weights.end + LEAST_OVERHANG;
    if ((covers_all && zeros.reach_file_end) ||
        (overhang_before && overhang_after && length_of(range) >= LEAST_BROKEN))
        return touched;
    return NULL;
}

/* Fails if one file has a gap. In each matrix where the loader met zeros, it probes an offset every
 * LEAST_BROKEN bytes, so that no gap can lie between two probes, and judges the zeros found. */
static enum status search_file(struct file_weights file, struct error *err)
{
    uint64_t judged = 0; /* every run of zeros before this offset has been judged */

    for (const struct extent *extent = file.first; extent < file.end; extent++) {
        const uint64_t last = extent->range.end - 1;

        for (uint64_t at = max_size(extent->range.begin, judged);
             extent->placement->notes.met_zeros && judged <= last; at += LEAST_BROKEN) {
            at = min_size(max_size(at, judged), last);
            struct zeros zeros = zeros_around(extent->view->fd, at);
            bool matters = length_of(zeros.range) >= LEAST_BROKEN || zeros.reach_file_end;
            const struct extent *damaged = matters ? find_damage(file, zeros) : NULL;
            if (damaged)
                return fail(err, ERR_INVALID,
                            "%s: bytes %" PRIu64 " to %" PRIu64 ", in tensor %s, are all zero, as "
                            "in an unfinished download; download the file again, and check it "
                            "with `hf cache verify`",
                            damaged->view->path, zeros.range.begin, zeros.range.end,
                            damaged->view->name);
            judged = max_size(zeros.range.end, at + 1);
        }
    }
    return OK;
}

static int by_file_and_offset(const void *left, const void *right)
{
    const struct extent *a = left, *b = right;

    if (a->view->fd != b->view->fd)
        return a->view->fd - b->view->fd;
    return (a->range.begin > b->range.begin) - (a->range.begin < b->range.begin);
}

/* Lists where each matrix's values and scales lie, sorted by file and offset, and returns the
 * number of extents. extents has room for two for each placement. Biases are left out: they are
 * shorter than any gap, and may well be zero. */
static size_t list_extents(const struct layout *layout, struct extent *extents)
{
    size_t count = 0;

    for (size_t i = 0; i < layout->count; i++) {
        const struct placement *placement = &layout->placements[i];
        const struct stored *from = placement->from;
        if (!placement->matrix || !from->values.name)
            continue;
        extents[count++] = values_extent(placement);
        if (!from->scales.name)
            continue;
        /* The second half of a fused matrix has its scales below those of the first. */
        size_t skipped = from->first_row / from->block_rows * from->scales.row_stride;
        struct extent *scales = &extents[count++];
        *scales = extent_of(placement, &from->scales, divide_up(from->rows, from->block_rows),
                            stored_scale_blocks(from));
        scales->range.begin += skipped;
        scales->range.end += skipped;
    }
    qsort(extents, count, sizeof *extents, by_file_and_offset);
    return count;
}

enum status refuse_gaps(const struct checkpoint *checkpoint, const struct layout *layout,
                        struct error *err)
{
    bool met_zeros = false;

    for (size_t i = 0; i < layout->count; i++)
        met_zeros |= layout->placements[i].matrix && layout->placements[i].notes.met_zeros;
    if (!met_zeros)
        return OK;

    struct extent *extents = calloc(2 * layout->count, sizeof *extents);
    if (!extents)
        return fail(err, ERR_MEMORY, "out of memory while checking the weights");
    const struct extent *end = extents + list_extents(layout, extents);
    enum status status = OK;
    for (struct file_weights file = {checkpoint, layout, extents, extents};
         status == OK && file.first < end; file.first = file.end) {
        while (file.end < end && file.end->view->fd == file.first->view->fd)
            file.end++;
        status = search_file(file, err);
    }
    free(extents);
    return status;
}
