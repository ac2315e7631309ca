/* gaps.h - tells a missing piece of a download from weights that really are zero.
 *
 * Downloaders size a file in advance and fill it in chunks, so a chunk that never came reads as
 * zeros. Dead and pruned experts are zeros too. The difference is where the zeros begin and end:
 * a model's own follow its rows and matrices, and a gap pays no heed to them.
 */
#pragma once

#include "experts/checkpoint/checkpoint.h"
#include "experts/load/layout.h"

/* Call it after loading. Only the matrices in which the loader met zeros are looked at again. */
MUST_CHECK enum status refuse_gaps(const struct checkpoint *checkpoint, const struct layout *layout,
                                   struct error *err);
