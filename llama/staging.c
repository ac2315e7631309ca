#include "llama/staging.h"

#include <stdlib.h>
#include <string.h>

#include "ggml.h"

enum { VALUE_BYTES = 4 };

/* One thread copies fewer values than this sooner than a team can start. */
enum { TEAM_VALUES = 32 << 10 };

void *staging_reserve(struct staging *staging, size_t bytes)
{
    if (bytes > staging->room) {
        free(staging->bytes);
        staging->bytes = malloc(bytes);
        staging->room = staging->bytes ? bytes : 0;
    }
    return staging->bytes;
}

/* Copies one row of a tensor of 4-byte values to `to`, back to back, whatever the tensor's strides.
 * Rows are numbered across all the outer axes. */
static void copy_row(char *to, const struct ggml_tensor *tensor, size_t row)
{
    const size_t length = (size_t)tensor->ne[0];
    const char *from = tensor->data;

    for (int axis = 1; axis < GGML_MAX_DIMS; row /= (size_t)tensor->ne[axis++])
        from += row % (size_t)tensor->ne[axis] * tensor->nb[axis];
    if (tensor->nb[0] == VALUE_BYTES)
        memcpy(to, from, length * VALUE_BYTES);
    else
        for (size_t i = 0; i < length; i++)
            memcpy(to + i * VALUE_BYTES, from + i * tensor->nb[0], VALUE_BYTES);
}

void *staging_copy(struct staging *staging, const struct ggml_tensor *tensor, int threads)
{
    const size_t length = (size_t)tensor->ne[0], rows = (size_t)ggml_nrows(tensor);
    char *copy = staging_reserve(staging, rows * length * VALUE_BYTES);

    if (!copy)
        return NULL;
#pragma omp parallel for num_threads(threads) if (rows * length >= TEAM_VALUES)
    for (size_t row = 0; row < rows; row++)
        copy_row(copy + row * length * VALUE_BYTES, tensor, row);
    return copy;
}

const void *staging_contiguous(struct staging *staging, const struct ggml_tensor *tensor,
                               int threads)
{
    return ggml_is_contiguous(tensor) ? tensor->data : staging_copy(staging, tensor, threads);
}
