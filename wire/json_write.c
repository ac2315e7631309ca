/* json_write.c - an array as nested JSON lists. The workers print a long array in pieces. Each
 * piece is printed where it would begin if all the numbers before it had the greatest length, and
 * then the gaps between the pieces are closed. */
#include "wire/json_write.h"

#include <stdio.h>
#include <string.h>

#include "base/decimal.h"
#include "wire/writer.h"

enum { MIN_PIECE_VALUES = 8192 };

/* A row is an innermost list, and a cell is one of its numbers. An empty row has one blank cell. */
struct printing {
    const struct named_array *array;
    struct shape shape;
    bool blank;
    size_t row_cells, cells, pieces;
    char *out, *ends[MAX_PIECES];
};

/* Works out an array's rows and cells, and the number of pieces to print it in. The shape ends at
 * its first length of 0, if any, which becomes one blank cell. */
static struct printing lay_out(const struct named_array *array)
{
    struct printing p = {.array = array};

    while (!p.blank && p.shape.rank < array->shape.rank) {
        size_t length = array->shape.lengths[p.shape.rank];
        p.blank = length == 0;
        p.row_cells = p.shape.lengths[p.shape.rank++] = max_size(length, 1);
    }
    p.cells = shape_values(&p.shape);
    p.pieces = pieces_for(p.cells, MIN_PIECE_VALUES);
    return p;
}

/* The index of a piece's first cell. The pieces share the cells equally. */
static size_t first_cell(const struct printing *p, size_t piece)
{
    return p->cells * piece / p->pieces;
}

/* The most bytes that the pieces before this one can take, which is where this one is printed. */
static size_t room_before(const struct printing *p, size_t piece)
{
    size_t cells = first_cell(p, piece), brackets = 2 * p->shape.rank;

    return cells * (DECIMAL_MAX_LENGTH + 1) + cells / p->row_cells * brackets +
           piece * (DECIMAL_ROOM + brackets);
}

/* Prints a bracket for each list that begins at a cell, or that ends just before it. */
static char *print_brackets(char *out, char bracket, const struct shape *shape, size_t cell)
{
    for (size_t lists = shape_lists_at(shape, cell); lists > 0; lists--)
        *out++ = bracket;
    return out;
}

/* Prints count of the array's values with commas between them, and returns the end of the text. */
static char *print_values(char *out, const struct named_array *array, size_t first, size_t count)
{
    if (array->dtype != DTYPE_I32)
        return decimal_print_list(out, (const float *)array->values + first, count);
    for (size_t i = 0; i < count; i++) {
        out = decimal_print_count(out, (uint64_t)((const int32_t *)array->values)[first + i]);
        *out++ = ',';
    }
    return out - (count > 0);
}

/* Prints one piece's cells at room_before, with their brackets and commas and a comma after the
 * last, and records where its text ends. */
static void print_piece(void *context, size_t piece)
{
    struct printing *p = context;
    char *out = p->out + room_before(p, piece);

    for (size_t cell = first_cell(p, piece), end = first_cell(p, piece + 1); cell < end;) {
        size_t count = min_size(end - cell, p->row_cells - cell % p->row_cells);
        out = print_brackets(out, '[', &p->shape, cell);
        out = print_values(out, p->array, cell, p->blank ? 0 : count);
        cell += count;
        out = print_brackets(out, ']', &p->shape, cell);
        *out++ = ',';
    }
    p->ends[piece] = out;
}

size_t printed_bytes(const struct named_array *array)
{
    struct printing p = lay_out(array);

    return room_before(&p, p.pieces);
}

char *print_numbers(char *out, const struct named_array *array, struct workers *workers)
{
    struct printing p = lay_out(array);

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

/* The most bytes that write_object can need for these arrays. */
static size_t object_room(const struct named_array *arrays, size_t count)
{
    size_t bytes = sizeof "}\n";

    for (size_t i = 0; i < count; i++)
        bytes += sizeof ",\"\":" + strlen(arrays[i].name) + printed_bytes(&arrays[i]);
    return bytes;
}

/* Writes {"name":[...],...} with a member for each array, and a newline, and sets *size. It never
 * fails. */
static enum status write_object(const struct named_array *arrays, size_t count,
                                struct workers *workers, char *start, size_t *size,
                                UNUSED struct error *err)
{
    char *out = start;

    for (size_t i = 0; i < count; i++) {
        out += sprintf(out, "%c\"%s\":", i ? ',' : '{', arrays[i].name);
        out = print_numbers(out, &arrays[i], workers);
    }
    *size = (size_t)(stpcpy(out, "}\n") - start);
    return OK;
}

const struct array_writer json_writer = {
    .media_type = JSON_TYPE, .room = object_room, .write = write_object};
