/* transcode.h - from a stored matrix to a packed one, a few panels at a time.
 *
 *     file or seed -> scan -+-> steps as they are stored -------+-> pack_step
 *                           '-> f32 -> f32, bf16, q8_0 or q4_0 -'
 *
 * The upper path is taken whenever the packed format is the stored one. `room` is scan_room bytes
 * of scratch memory, aligned to CACHE_LINE.
 */
#pragma once

#include "experts/formats/bf12.h"
#include "experts/storage/scan.h"

struct transcode {
    const struct stored *from;
    const struct matrix *to; /* from's stored_shape, or else f32, bf16, bf12, q8_0 or q4_0 */
    size_t first_panel, panels;
    struct spill_area *spills;
    float largest_scale; /* raised to the largest that quantizing chooses */
    struct scan_notes *notes;
};

/* Reads the job's panels, converts them if the packed format is not the stored one, and packs them.
 * It fails if a weight is not finite, or is too large for the format. Threads may fill different
 * panels at once, each with its own room. */
MUST_CHECK enum status transcode(struct transcode *job, void *room, struct error *err);

/* Reads a matrix of one row, such as a bias, as plain floats, padded with zeros to a whole step. */
MUST_CHECK enum status transcode_vector(const struct stored *from, float *to,
                                        struct scan_notes *notes, void *room, struct error *err);

/* Fails with a message that the weights are too "large" or too "small" for the format asked for. */
MUST_CHECK enum status transcode_misfit(const struct stored *from, const struct matrix *to,
                                        const char *too, struct error *err);
