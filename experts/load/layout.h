/* layout.h - where each matrix and vector goes in one block of memory, as a flat list.
 *
 *     | placement | placement | ... | placement | spills of 12-bit bf16, mostly unused |
 *     '---------------- bytes ------------------'
 *
 * The block holds no pointers, so it may lie at any address that is aligned to CACHE_LINE. On
 * several NUMA nodes the same bytes lie in another order, which sharing.h draws.
 */
#pragma once

#include "experts/storage/scan.h"

/* The place in the block of one matrix, one vector or one table of indexes. */
struct placement {
    const struct stored *from;
    struct matrix *matrix; /* share_block points its panels into the block; NULL for a vector */
    const float **vector;  /* share_block points this into the block instead */
    const int32_t **table; /* or this */
    unsigned experts;      /* a table's entries are below this; 0 if it is a matrix's order */
    size_t offset;         /* the bytes of all earlier placements */
    bool has_halves;       /* the matrix holds a gate and an up, each of whole panels */
    void *place;           /* share_block sets it, unless it divides the placement into shares */

    /* For a routed expert's matrix, the placement of the same matrix in the layer's first expert.
     * For anything else, this placement itself. The leader gathers all the experts' findings. */
    struct placement *leader;

    /* The loader fills these in. */
    float largest_scale; /* in a leader: the largest scale that quantizing chose in any expert */
    struct scan_notes notes;
};

struct layout {
    struct placement *placements; /* by ascending offset; the owner allocates enough of them */
    size_t count;
    size_t bytes;
    size_t bf12_bytes; /* of the placements that are 12-bit bf16 */
};

/* Each appends a placement to the layout, and borrows its arguments. matrix must already have its
 * shape and format. A vector is held as floats, and a table as int32. */
void layout_add_matrix(struct layout *layout, const struct stored *from, struct matrix *matrix);
void layout_add_vector(struct layout *layout, const struct stored *from, const float **vector);
void layout_add_table(struct layout *layout, const struct stored *from, unsigned experts,
                      const int32_t **table);

/* Appends a placement for the order of a reordered matrix's inputs: an int32 for each column. */
void layout_add_order(struct layout *layout, const struct stored *matrix, const int32_t **order);

/* The size of the whole block. It includes the worst case for 12-bit bf16, in which no step fits 12
 * bits and each spills the rest of its bits to the block's end. */
size_t layout_block_bytes(const struct layout *layout);

/* How much of the block is likely to be written, and so to take memory. That is every placement,
 * and 1% of the 12-bit bf16 bytes more for spills. */
size_t layout_resident_bytes(const struct layout *layout);
