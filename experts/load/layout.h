/* layout.h - where each matrix and vector goes in one block of memory, as a flat list.
 *
 *     | placement | placement | ... | placement | spills of 12-bit bf16, mostly unused |
 *     '---------------- bytes ------------------'
 *
 * The block holds no pointers, so it may lie at any address that is aligned to CACHE_LINE.
 */
#pragma once

#include "experts/storage/scan.h"

/* One matrix or one vector. */
struct placement {
    const struct stored *from;
    struct matrix *matrix; /* the loader points its panels into the block; NULL for a vector */
    const float **vector;  /* the loader points this into the block instead */
    size_t offset;         /* from the block's start */

    /* For a routed expert's projection, the same projection of the layer's first expert. Any other
     * placement leads itself. */
    struct placement *leader;

    /* The loader fills these in. */
    float largest_scale; /* only in a leader: the largest that quantizing chose for any it leads */
    struct scan_notes notes;
};

struct layout {
    struct placement *placements; /* by ascending offset; the owner gives room for them all */
    size_t count;
    size_t bytes;
    size_t bf12_bytes; /* of the placements that are 12-bit bf16 */
};

/* These append a placement. They borrow their arguments, and matrix has its shape already. */
void layout_add_matrix(struct layout *layout, const struct stored *from, struct matrix *matrix);
void layout_add_vector(struct layout *layout, const struct stored *from, const float **vector);

/* The size of the whole block, with room for every step of 12-bit bf16 to spill. */
size_t layout_block_bytes(const struct layout *layout);

/* How much of the block is likely to be written, and so to take memory. */
size_t layout_resident_bytes(const struct layout *layout);
