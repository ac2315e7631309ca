/* scan.h - reads some panels of a stored matrix, or draws random ones, and hands them over a step
 * at a time, decoded and checked.
 *
 * A file is read in chunks of about 256 KiB, which fit a core's cache. Each chunk is transposed
 * into planes a run at a time, and a run is up to 8 steps of one panel.
 */
#pragma once

#include "experts/storage/stored.h"

/* Receives the step whose first weight is [top][left]. Whatever lies outside the matrix is zero. */
typedef enum status step_visitor(void *context, size_t top, size_t left, const struct step *step,
                                 struct error *err);

/* What scans learn about the stored bytes. It starts as zeros. It comes out the same however a
 * matrix is cut into scans, and whether or not they ask for floats. */
struct scan_notes {
    uint64_t checksum; /* of the values, scales and zero points; the sum over all the scans */
    bool met_zeros;    /* as view_read reports them */
};

struct stored_scan {
    const struct stored *stored;
    size_t first_panel, panels; /* up to scan_panels of them */
    bool as_floats; /* else in stored_shape's format, with scales only where a group begins */
    step_visitor *visit;
    void *context;
    struct scan_notes *notes; /* the scan adds to these */
};

/* The most panels that one scan may cover. */
size_t scan_panels(const struct stored *stored);
/* The scratch memory that a scan needs; a multiple of CACHE_LINE. */
size_t scan_room(const struct stored *stored);

/* Reads and decodes the scan's panels, or draws random ones, and calls the visitor once for each
 * step. What it reads also goes into the scan's notes. It stops if a read or the visitor fails, or
 * if a weight or scale is not finite. room is aligned to CACHE_LINE. */
MUST_CHECK enum status scan_steps(const struct stored_scan *scan, void *room, struct error *err);
