/* sharing.h - lays a layout out in its block so that each NUMA node holds rows of every matrix.
 *
 * A node's share of a matrix is in proportion to its threads. Such a share is far smaller than a
 * huge page, and a process may only have some 65,000 ranges of memory with a policy of their own.
 * So all of one node's shares lie together, and are bound to the node as a single range:
 *
 *     | vectors, tables | A0 B0 C0 ... | A1 B1 C1 ... | spills of 12-bit bf16 |
 *                       '--- node 0 ---'--- node 1 ---'
 *
 * Here A1 is node 1's share of matrix A. The block is no larger than on one node, where everything
 * lies at its offset in the layout.
 */
#pragma once

#include "experts/load/layout.h"
#include "experts/moed.h"

struct sharing {
    struct share *shares; /* which the matrices borrow; the owner frees them */
    struct moed_numa numa;
};

/* Points the layout's matrices, vectors and tables at their places in block, and binds each node's
 * part to that node. block has layout_block_bytes, is aligned to CACHE_LINE, and should not have
 * been written yet. threads is the team that will read the weights, so 1 means no shares.
 *
 * There are no shares either if the calling thread has a memory policy, as from numactl --membind
 * or --interleave. A kernel that refuses to bind is no failure, and is noted in sharing->numa. */
MUST_CHECK enum status share_block(const struct layout *layout, uint8_t *block, unsigned threads,
                                   struct sharing *sharing, struct error *err);
