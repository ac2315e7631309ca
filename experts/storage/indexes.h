/* indexes.h - reads tensors of whole numbers that index something, such as experts or groups. */
#pragma once

#include "experts/storage/view.h"

/* Reads the first count values of a contiguous I32 or I64 view. Fails, naming the tensor, unless
 * each is from 0 to limit - 1. what is the things that they index, for that message. */
MUST_CHECK enum status indexes_read(const struct view *view, size_t count, size_t limit,
                                    const char *what, int32_t *indexes, struct error *err);
