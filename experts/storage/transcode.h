/* transcode.h - from a stored matrix to a packed one, a few panels at a time.
 *
 *     file or seed -> strip -+-> its own floats ------------------+-> matrix_pack
 *                            +-> steps ---------------------------+
 *                            '-> f32 -> f32, bf16, q8_0 or q4_0 --'
 *
 * The first two ways keep the stored values, and are taken whenever the formats agree.
 */
#pragma once

#include "base/error.h"
#include "experts/storage/stored.h"

struct transcode {
    const struct stored *from;
    const struct matrix *to; /* from's stored_shape, or any shape in the third way's formats */
    size_t first_panel, panels;
    float largest_scale; /* raised to the largest that quantizing chooses */
};

/* Enough for so many panels at once. */
size_t transcode_scratch_bytes(const struct stored *from, const struct matrix *to, size_t panels);

/* Threads may fill different panels at once, each with its own aligned scratch. */
MUST_CHECK enum status transcode(struct transcode *job, void *scratch, struct error *err);

/* Says that the weights are too "large" or too "small" for the format asked for. */
MUST_CHECK enum status transcode_misfit(const struct stored *from, const struct matrix *to,
                                        const char *too, struct error *err);
