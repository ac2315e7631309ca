/* words.h - decodes integer codes that share 32-bit words, as GPTQ and AWQ store them, with their
 * columns in any order. */
#pragma once

#include "experts/storage/stored.h"

/* A view of a matrix's words as plain 32-bit cells. */
struct view words_view(const struct stored *stored);

/* The words that hold an area of the matrix. The area begins at a word. */
struct area words_area(const struct stored *stored, struct area area);

/* Sets a step's codes from the words of an area that has been read. The step's rows are `rows` of
 * the area's, from top on, and its columns are the count that cols lists. Any other code is 0. */
void words_decode(const struct stored *stored, struct cells words, size_t top, size_t rows,
                  const int32_t *cols, size_t count, struct step *step);

/* The scratch memory that stored_order needs; a multiple of CACHE_LINE. */
size_t stored_order_room(const struct stored *stored);

/* For a matrix that has groups, sets order[c] to the file's column that is loaded as column c.
 * Fails unless every scale block gets as many columns as it would without groups, and unless the
 * matrix is either reordered or already in order. */
MUST_CHECK enum status stored_order(const struct stored *stored, int32_t *order, void *room,
                                    struct error *err);
