/* walk.h - some panels of a stored matrix, a step at a time: read or drawn, decoded and checked.
 *
 * Files are read in patches that fit a core's cache, and whose shape suits the way that they lie.
 * A patch is turned into planes a run of steps at a time.
 */
#pragma once

#include "experts/storage/stored.h"

/* Takes the step whose first weight is [top][left]. What lies outside the matrix is zero. */
typedef enum status step_visitor(void *context, size_t top, size_t left, const struct step *step,
                                 struct error *err);

/* What walks find out about the stored bytes on their way. It starts as zeros, and comes out the
 * same however a matrix is cut into walks, and whether or not they ask for floats. */
struct walk_notes {
    uint64_t checksum; /* of the values, scales and zero points; the sum over all the walks */
    bool met_zeros;    /* as view_read reports them */
};

struct stored_walk {
    const struct stored *stored;
    size_t first_panel, panels; /* up to walk_panels of them */
    bool as_floats; /* else in stored_shape's format, with scales only where a group begins */
    step_visitor *visit;
    void *context;
    struct walk_notes *notes; /* the walk adds to these */
};

/* How many panels to walk at once, and the memory for that: a multiple of CACHE_LINE. */
size_t walk_panels(const struct stored *stored);
size_t walk_room(const struct stored *stored);

/* Visits every step once, until one fails or a weight is not finite. room is aligned. */
MUST_CHECK enum status walk_steps(const struct stored_walk *walk, void *room, struct error *err);
