/* unfilled.h - tells a download that was given its size, but not all its bytes, from weights.
 *
 * Weights have no checksum, and whole rows or experts may rightly be zero. But they do not break
 * off in the middle of a row and stay zero, which is what a download does wherever it stopped.
 */
#pragma once

#include "experts/checkpoint/catalog.h"

/* Looks at the end of a mapped file, and at its holes: as a rule, at one page. The tensors are all
 * of that open file's, in the order in which they lie. */
MUST_CHECK enum status refuse_unfilled(const uint8_t *bytes, size_t size,
                                       const struct tensor *tensors, size_t count,
                                       struct error *err);
