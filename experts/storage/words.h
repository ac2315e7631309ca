/* words.h - integer codes that share 32-bit words, as GPTQ and AWQ store them, with their columns
 * in any order. These functions rearrange them into planes that the types' decoders can read. */
#pragma once

#include "experts/storage/stored.h"

/* A view of a matrix's words as plain 32-bit cells. */
struct view words_view(const struct stored *stored);

/* The words that hold an area of the matrix. The area begins at a word. */
struct area words_area(const struct stored *stored, struct area area);

/* Makes count planes of a panel whose words have PACKING_OUTPUTS. Each word of a plane gets 8
 * consecutive columns of its row, as with PACKING_INPUTS. */
void words_transpose_nibbles(const struct cells *words, size_t count, plane *planes);

/* Makes planes of the cols columns that order lists, from the planes of a whole panel's words. */
void words_reorder(const struct stored *stored, plane const *panel, const int32_t *order,
                   size_t cols, plane *planes);

/* The scratch memory that stored_order needs; a multiple of CACHE_LINE. */
size_t stored_order_room(const struct stored *stored);

/* For a matrix that has groups, sets order[c] to the file's column that is loaded as column c.
 * Fails unless every scale block gets as many columns as it would without groups, and unless the
 * matrix is either reordered or already in order. */
MUST_CHECK enum status stored_order(const struct stored *stored, int32_t *order, void *room,
                                    struct error *err);
