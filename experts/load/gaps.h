/* gaps.h - tells a missing chunk of a download (a gap) from weights that really are zero.
 *
 * Downloaders size a file in advance and fill it in chunks, so a chunk that never came reads as
 * zeros. Dead and pruned experts are zeros too. The difference is where the zeros begin and end: a
 * model's own zeros line up with its rows and matrices, and a gap's do not.
 */
#pragma once

#include "experts/checkpoint/checkpoint.h"
#include "experts/load/layout.h"

/* Fails, naming the file and the bytes, if the loaded weights have a gap. Call it after
 * loader_fill. It reads again only the matrices in which the loader met zeros. */
MUST_CHECK enum status refuse_gaps(const struct checkpoint *checkpoint, const struct layout *layout,
                                   struct error *err);
