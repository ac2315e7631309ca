/* json_print.c - a result as nested JSON lists. A long one is printed in pieces, each at the
 * farthest place where it could begin, and then the gaps are closed. */
#include <string.h>

#include "base/decimal.h"
#include "server/body/json_numbers.h"

enum { WORTH_SHARING = 8192 }; /* numbers */

/* A row is an innermost list, and a cell is one of its numbers. An empty row has one blank cell. */
struct printing {
    const struct result *result;
    struct shape shape;
    bool blank;
    size_t row_cells, cells, pieces;
    char *out, *ends[MAX_PIECES];
};

static struct printing lay_out(const struct result *result)
{
    struct printing p = {.result = result};

    while (!p.blank && p.shape.rank < result->shape.rank) {
        size_t length = result->shape.lengths[p.shape.rank];
        p.blank = length == 0;
        p.row_cells = p.shape.lengths[p.shape.rank++] = max_size(length, 1);
    }
    p.cells = shape_values(&p.shape);
    p.pieces = pieces_for(p.cells, WORTH_SHARING);
    return p;
}

static size_t first_cell(const struct printing *p, size_t piece)
{
    return p->cells * piece / p->pieces;
}

static size_t room_before(const struct printing *p, size_t piece)
{
    size_t cells = first_cell(p, piece), brackets = 2 * p->shape.rank;

    return cells * (DECIMAL_MAX_LENGTH + 1) + cells / p->row_cells * brackets +
           piece * (DECIMAL_ROOM + brackets);
}

static char *print_brackets(char *out, char bracket, const struct shape *shape, size_t cell)
{
    for (size_t lists = shape_lists_at(shape, cell); lists > 0; lists--)
        *out++ = bracket;
    return out;
}

static char *print_values(char *out, const struct result *result, size_t first, size_t count)
{
    if (result->dtype != DTYPE_I32)
        return decimal_print_list(out, (const float *)result->values + first, count);
    for (size_t i = 0; i < count; i++) {
        out = decimal_print_count(out, (uint64_t)((const int32_t *)result->values)[first + i]);
        *out++ = ',';
    }
    return out - (count > 0);
}

static void print_piece(void *context, size_t piece)
{
    struct printing *p = context;
    char *out = p->out + room_before(p, piece);

    for (size_t cell = first_cell(p, piece), end = first_cell(p, piece + 1); cell < end;) {
        size_t count = min_size(end - cell, p->row_cells - cell % p->row_cells);
        out = print_brackets(out, '[', &p->shape, cell);
        out = print_values(out, p->result, cell, p->blank ? 0 : count);
        cell += count;
        out = print_brackets(out, ']', &p->shape, cell);
        *out++ = ',';
    }
    p->ends[piece] = out;
}

size_t printed_bytes(const struct result *result)
{
    struct printing p = lay_out(result);

    return room_before(&p, p.pieces);
}

char *print_numbers(char *out, const struct result *result, struct workers *workers)
{
    struct printing p = lay_out(result);

    p.out = out;
    workers_share(workers, p.pieces, print_piece, &p);
    out = p.ends[0];
    for (size_t piece = 1; piece < p.pieces; piece++) {
        const char *start = p.out + room_before(&p, piece);
        memmove(out, start, (size_t)(p.ends[piece] - start));
        out += p.ends[piece] - start;
    }
    return out - 1; /* without the last comma */
}
