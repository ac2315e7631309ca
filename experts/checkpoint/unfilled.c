#include "experts/checkpoint/unfilled.h"

#include <string.h>
#include <unistd.h>

#include "experts/storage/cells.h"

enum {
    BLANK_BYTES = 64 << 10, /* of zeros, at the least */
    LEAST_MISSING = 64,     /* bytes of the row that breaks off */
    MOST_HOLES = 64,
};

static bool is_blank(const uint8_t *bytes)
{
    return !*bytes && memcmp(bytes, bytes + 1, BLANK_BYTES - 1) == 0;
}

static bool is_dense_before(const uint8_t *end, size_t bytes)
{
    for (size_t back = 4; back <= bytes; back += 4)
        if (word_at(end - back) == 0)
            return false;
    return true;
}

/* Where some blank begins, between low and a place that is blank. */
static size_t start_of_blank(const uint8_t *bytes, size_t low, size_t blank)
{
    while (blank - low > 1) {
        size_t middle = low + (blank - low) / 2;
        *(is_blank(bytes + middle) ? &blank : &low) = middle;
    }
    return blank;
}

/* Whether weights stop at this byte, well short of a row's end, after a row's length with no gap.
 * Pruned weights have gaps, and may stop anywhere. */
static bool breaks_off(const uint8_t *bytes, const struct tensor *t, size_t at)
{
    if (t->rank < 2 || at < t->offset || at - t->offset >= t->bytes)
        return false;
    size_t row_bytes =
        t->bytes / max_size(t->shape[0], 1) / (t->rank > 2 ? max_size(t->shape[1], 1) : 1);
    if (row_bytes < 2 * LEAST_MISSING || at - t->offset < row_bytes)
        return false;
    size_t into_row = (at - t->offset) % row_bytes;
    return into_row > 0 && row_bytes - into_row >= LEAST_MISSING &&
           is_dense_before(bytes + at, row_bytes);
}

enum status refuse_unfilled(const uint8_t *bytes, size_t size, const struct tensor *tensors,
                            size_t count, struct error *err)
{
    const int fd = tensors->shard->fd;
    size_t data = tensors->offset;

    for (size_t i = 0; i < MOST_HOLES && size > BLANK_BYTES && data < size - BLANK_BYTES; i++) {
        /* The file's end counts as a hole. A failure, or no more data, gives SIZE_MAX. */
        size_t hole = min_size((size_t)lseek(fd, (off_t)data, SEEK_HOLE), size - BLANK_BYTES);

        if (is_blank(bytes + hole)) {
            size_t at = start_of_blank(bytes, data, hole);
            for (const struct tensor *t = tensors; t < tensors + count; t++)
                if (breaks_off(bytes, t, at))
                    return fail(err, ERR_INVALID,
                                "tensor %s breaks off into zeros at byte %zu, as an unfinished "
                                "download does",
                                t->name, at);
        }
        if (hole == size - BLANK_BYTES)
            break;
        data = (size_t)lseek(fd, (off_t)hole, SEEK_DATA);
    }
    return OK;
}
