/* staging.h - gives the engine a ggml tensor's values back to back, copying them only if it must.
 */
#pragma once

#include <stddef.h>

struct ggml_tensor;

/* Memory that is kept from call to call, and only grows. It starts as zero; free its bytes. */
struct staging {
    void *bytes;
    size_t room;
};

/* Makes room for so many bytes, and returns it, or NULL on failure. The old contents are lost. */
void *staging_reserve(struct staging *staging, size_t bytes);

/* Copies a tensor of 4-byte values, whatever its strides, back to back into the staging memory, and
 * returns that, or NULL on failure. The threads share a large tensor. */
void *staging_copy(struct staging *staging, const struct ggml_tensor *tensor, int threads);

/* The tensor's own data if it is contiguous, or else a copy. */
const void *staging_contiguous(struct staging *staging, const struct ggml_tensor *tensor,
                               int threads);
