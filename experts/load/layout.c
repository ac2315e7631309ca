#include "experts/load/layout.h"

#include "experts/formats/bf12.h"

/* A step of 12-bit bf16 that spills grows by a third, and under 1% of trained steps spill. Allowing
 * for 3% of them takes 1 byte for every 100. */
enum { PACKED_BYTES_PER_SPILLED = 100 };

/* Adds a placement of this many bytes at the layout's end. */
static struct placement *append(struct layout *layout, const struct stored *from, size_t bytes)
{
    struct placement *placement = &layout->placements[layout->count++];

    *placement = (struct placement){.from = from, .offset = layout->bytes, .leader = placement};
    layout->bytes += bytes;
    return placement;
}

void layout_add_matrix(struct layout *layout, const struct stored *from, struct matrix *matrix)
{
    append(layout, from, matrix_bytes(matrix))->matrix = matrix;
    if (matrix->format == FORMAT_BF12)
        layout->bf12_bytes += matrix_bytes(matrix);
}

void layout_add_vector(struct layout *layout, const struct stored *from, const float **vector)
{
    append(layout, from, round_up(from->cols, STEP) * sizeof(float))->vector = vector;
}

void layout_add_table(struct layout *layout, const struct stored *from, unsigned experts,
                      const int32_t **table)
{
    struct placement *placement =
        append(layout, from, round_up(from->rows * from->cols * sizeof **table, CACHE_LINE));

    placement->table = table;
    placement->experts = experts;
}

void layout_add_order(struct layout *layout, const struct stored *matrix, const int32_t **order)
{
    append(layout, matrix, round_up(matrix->cols * sizeof **order, CACHE_LINE))->table = order;
}

size_t layout_block_bytes(const struct layout *layout)
{
    return layout->bytes + bf12_most_spilled(layout->bf12_bytes);
}

size_t layout_resident_bytes(const struct layout *layout)
{
    return layout->bytes + layout->bf12_bytes / PACKED_BYTES_PER_SPILLED;
}
