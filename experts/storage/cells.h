/* cells.h - a rectangle of a tensor in memory, laid out as in its file, and how to make planes of
 * it.
 *
 * These functions always read PANEL_ROWS rows and whole vectors, even past the rectangle's edge.
 * view_room leaves memory for that.
 */
#pragma once

#include <string.h>

#include "experts/storage/step.h"

/* A grid of cells. A cell is one value, or one block of a quantized type. */
struct cells {
    const uint8_t *first;
    size_t row_pitch, cell_pitch; /* in bytes */
};

enum { TRANSPOSED_WORDS = 16 }; /* cells_transpose reads each row in multiples of this */

/* The same grid, starting at another row and cell. */
static inline struct cells cells_from(struct cells cells, size_t row, size_t cell)
{
    cells.first += row * cells.row_pitch + cell * cells.cell_pitch;
    return cells;
}

/* Loads 32 bits from an address that need not be aligned. */
static inline uint32_t word_at(const uint8_t *bytes)
{
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* For rows whose cells are contiguous: sets planes[w][r] to 32-bit word w of row r, for each w
 * below words. */
void cells_transpose(const struct cells *cells, size_t words, plane *planes);

/* Fills planes as cells_transpose does, from cells of 1, 2 or 4 bytes with any strides. Usually the
 * file holds the matrix transposed. */
void cells_gather(const struct cells *cells, size_t size, size_t words, plane *planes);
