/* transcode.h - from a stored matrix to a packed one, a few panels at a time.
 *
 *     file or seed -> walk -+-> steps as they are stored -------+-> pack_step
 *                           '-> f32 -> f32, bf16, q8_0 or q4_0 -'
 *
 * The first way is taken whenever the formats agree. Both need walk_room of aligned memory.
 */
#pragma once

#include "experts/formats/bf12.h"
#include "experts/storage/walk.h"

struct transcode {
    const struct stored *from;
    const struct matrix *to; /* from's stored_shape, or any shape in the second way's formats */
    size_t first_panel, panels;
    struct spill_area *spills;
    float largest_scale; /* raised to the largest that quantizing chooses */
    struct walk_notes *notes;
};

/* Threads may fill different panels at once, each with its own room. */
MUST_CHECK enum status transcode(struct transcode *job, void *room, struct error *err);

/* A matrix of one row, to plain floats padded to a whole step. */
MUST_CHECK enum status transcode_vector(const struct stored *from, float *to,
                                        struct walk_notes *notes, void *room, struct error *err);

/* Says that the weights are too "large" or too "small" for the format asked for. */
MUST_CHECK enum status transcode_misfit(const struct stored *from, const struct matrix *to,
                                        const char *too, struct error *err);
