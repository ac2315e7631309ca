/* cells.h - part of a tensor in memory, lying as in its file, and how to turn it into planes.
 *
 * These take PANEL_ROWS rows and whole vectors, whatever is there: view_room allows for that.
 */
#pragma once

#include <string.h>

#include "experts/storage/step.h"

/* A cell is a value, or a block of them. */
struct cells {
    const uint8_t *first;
    size_t row_pitch, cell_pitch; /* in bytes */
};

enum { TURNED_WORDS = 16 }; /* that cells_turn takes at a time */

static inline struct cells cells_from(struct cells cells, size_t row, size_t cell)
{
    cells.first += row * cells.row_pitch + cell * cells.cell_pitch;
    return cells;
}

static inline uint32_t word_at(const uint8_t *bytes)
{
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Makes a plane of each of the first words of rows whose cells are contiguous. */
void cells_turn(const struct cells *cells, size_t words, plane *planes);

/* The same for cells of 1, 2 or 4 bytes that lie any way at all: as a rule, transposed. */
void cells_weave(const struct cells *cells, size_t size, size_t words, plane *planes);
