#include "experts/storage/indexes.h"

#include <inttypes.h>

enum { AT_ONCE = 2048 };

enum status indexes_read(const struct view *view, size_t count, size_t limit, const char *what,
                         int32_t *indexes, struct error *err)
{
    const size_t size = storage_bytes(view->type, 1);
    union {
        int32_t narrow[AT_ONCE];
        int64_t wide[AT_ONCE];
    } read;

    for (size_t first = 0; first < count; first += AT_ONCE) {
        size_t some = min_size(count - first, AT_ONCE);

        TRY(view_read_bytes(view, first * size, some * size, &read, err));
        for (size_t i = 0; i < some; i++) {
            int64_t index = view->type == STORAGE_I64 ? read.wide[i] : read.narrow[i];
            if ((uint64_t)index >= limit)
                return fail(err, ERR_INVALID,
                            "%s: tensor %s holds %" PRId64 ", but the %s are numbered 0 to %zu; "
                            "the file is damaged, so download or convert it again",
                            view->path, view->name, index, what, limit - 1);
            indexes[first + i] = (int32_t)index;
        }
    }
    return OK;
}
