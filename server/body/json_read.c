/* json_read.c - reads nested JSON lists of numbers as a tensor. There are two readers.
 *
 * The fast reader is parallel. In well-formed text, the number of commas before a value is its
 * index, and the index says which brackets must surround it. So the text is cut at commas, and the
 * workers read the pieces at the same time.
 *
 * If the lists are empty or malformed, the fast reader gives up. The careful reader then goes
 * through them list by list, and can say where the text is wrong, and why. */
#include <stdatomic.h>
#include <stdio.h>

#include "base/decimal.h"
#include "base/per_cpu.h"
#include "server/body/json_read.h"
#include "server/body/validate.h"

enum { MIN_PIECE_BYTES = 64 << 10 };

PER_CPU static size_t count_commas(const char *text, size_t size)
{
    enum { LANES = 64, MOST_ROUNDS = UINT8_MAX };
    size_t total = 0, at = 0;

    while (size - at >= LANES) {
        uint8_t counts[LANES] = {0}; /* so that a vector holds as many counts as characters */
        for (size_t rounds = min_size((size - at) / LANES, MOST_ROUNDS); rounds--; at += LANES)
            for (size_t i = 0; i < LANES; i++)
                counts[i] += text[at + i] == ',';
        for (size_t i = 0; i < LANES; i++)
            total += counts[i];
    }
    for (; at < size; at++)
        total += text[at] == ',';
    return total;
}

/* The fast reader. A piece is the text between two commas, or a comma and an end of the lists. */

struct pieces {
    struct json_cursor whole;
    size_t count, numbers;
    struct text_piece {
        struct json_cursor text;
        size_t first, numbers; /* the index of its first number, and its commas plus one */
    } list[MAX_PIECES];

    struct shape shape;
    float *out;
    atomic_bool failed;
};

/* The text of the lists that begin at the cursor. They end before the next key's quote, less any
 * commas, braces and spaces before that quote. */
static struct json_cursor extent_of_lists(struct json_cursor text)
{
    const char *key = memchr(text.at, '"', cursor_left(&text));

    text.end = key ? key : text.end;
    while (strchr(",} \t\r\n", text.end[-1]))
        text.end--;
    return text;
}

/* Counts the numbers in one piece, as its commas plus one. */
static void count_piece(void *context, size_t index)
{
    struct text_piece *piece = &((struct pieces *)context)->list[index];

    piece->numbers = count_commas(piece->text.at, cursor_left(&piece->text)) + 1;
}

/* Cuts all->whole at commas into pieces of about equal size, and finds the index of each piece's
 * first number. */
static void cut_into_pieces(struct pieces *all, struct workers *workers)
{
    struct json_cursor rest = all->whole;

    for (size_t left = pieces_for(cursor_left(&rest), MIN_PIECE_BYTES); left > 0; left--) {
        struct json_cursor *text = &all->list[all->count++].text;
        size_t share = cursor_left(&rest) / left;
        const char *comma = memchr(rest.at + share, ',', cursor_left(&rest) - share);

        *text = rest;
        if (!comma)
            break;
        text->end = comma;
        rest.at = comma + 1;
    }
    workers_share(workers, all->count, count_piece, all);
    for (struct text_piece *piece = all->list; piece < all->list + all->count; piece++) {
        piece->first = all->numbers;
        all->numbers += piece->numbers;
    }
}

/* Fills in the lengths of all->shape, whose rank is set. The first list at each depth gives that
 * depth's length, and the count of numbers gives the outermost. Returns false if they do not
 * fit. */
static bool guess_shape(struct pieces *all)
{
    struct json_cursor text = all->whole;
    size_t *lengths = all->shape.lengths, last = all->shape.rank - 1;

    for (size_t depth = last, rows = 1, inner_rows = 1; depth > 0; rows++) {
        const char *row_end = memchr(text.at, ']', cursor_left(&text));
        if (!row_end)
            return false;
        if (depth == last)
            lengths[depth--] = count_commas(text.at, (size_t)(row_end - text.at)) + 1;
        text.at = row_end + 1;
        for (size_t closed = last - 1; closed > 0 && cursor_take(&text, "]"); closed--)
            if (closed == depth) {
                lengths[depth--] = rows / inner_rows;
                inner_rows = rows;
            }
    }
    lengths[0] = 1; /* so that the product is of the others */
    lengths[0] = all->numbers / shape_values(&all->shape);
    return shape_values(&all->shape) == all->numbers;
}

/* Consumes count brackets of one kind. Returns false if there are fewer. */
static bool take_brackets(struct json_cursor *text, const char *bracket, size_t count)
{
    while (count > 0 && cursor_take(text, bracket))
        count--;
    return count == 0;
}

/* Reads one piece's numbers into all->out. Sets all->failed unless its brackets are exactly those
 * that the shape calls for. */
static void read_piece(void *context, size_t index)
{
    struct pieces *all = context;
    struct json_cursor text = all->list[index].text;
    size_t next = all->list[index].first, end = next + all->list[index].numbers, count = 0;
    size_t width = all->shape.lengths[all->shape.rank - 1];
    bool sound = true;

    for (; sound && next < end; next += count)
        sound = take_brackets(&text, "[", shape_lists_at(&all->shape, next)) &&
                decimal_parse_list(&text.at, text.end, all->out + next, &count) == DECIMAL_OK &&
                count == min_size(end - next, width - next % width) &&
                take_brackets(&text, "]", shape_lists_at(&all->shape, next + count)) &&
                (next + count < end ? cursor_take(&text, ",") : cursor_peek(&text) < 0);
    if (!sound)
        all->failed = true;
}

/* The careful reader. The first list at each depth sets the length that the others must have. */

struct scan {
    struct json_cursor *cursor;
    struct array_view *tensor;
    const struct request *tokens_of; /* NULL, or the request whose width each row must have */
    float *next;
    size_t place[MAX_RANK];
    struct error *err;
};

struct place_text {
    char text[32 + sizeof(struct shape_text)];
};

/* Names the list or number that is being read at a depth, such as "tokens[3]". */
static struct place_text place_text(const struct scan *scan, size_t depth)
{
    struct place_text out;
    char *at = stpcpy(out.text, scan->tensor->name);

    for (size_t i = 0; i < depth; i++)
        at += sprintf(at, "[%zu]", scan->place[i]);
    return out;
}

/* Fails with a message that what was expected at the place being read at that depth. */
static enum status expected(const struct scan *scan, const char *what, size_t depth)
{
    error_set(scan->err, "%s %s", what, place_text(scan, depth).text);
    return cursor_expected(scan->cursor, scan->err->message, scan->err);
}

/* Fails with a message that names the place being read, and says that it holds no number, or a
 * number that is not finite in f32. */
static enum status bad_number(const struct scan *scan, enum decimal_result result)
{
    struct json_cursor *cursor = scan->cursor;
    size_t rank = scan->tensor->shape.rank;

    if (result == DECIMAL_SYNTAX)
        return expected(scan, "a finite number for", rank);
    return fail(scan->err, ERR_INVALID, "%s is %.*s, which is not finite in f32",
                place_text(scan, rank).text, cursor_excerpt(cursor), cursor->at);
}

/* Checks the length of a list that has just ended against the earlier lists at its depth, and a
 * token's length against the layer. The first list at a depth sets that length in the shape. */
static enum status check_length(const struct scan *scan, size_t depth, size_t length)
{
    struct shape *shape = &scan->tensor->shape;
    bool innermost = depth + 1 == shape->rank, no_tokens = depth == 0 && length == 0;
    const struct request *request = scan->tokens_of;

    if (request && innermost && length != request_width(request) && !no_tokens)
        return fail(scan->err, ERR_INVALID, "%s has %zu value%s; layer %u takes %zu",
                    place_text(scan, depth).text, length, length == 1 ? "" : "s",
                    request->layer->index, request_width(request));
    if (shape->lengths[depth] == SIZE_MAX)
        shape->lengths[depth] = length;
    if (shape->lengths[depth] != length)
        return fail(scan->err, ERR_INVALID, "%s has length %zu, but those before it have %zu",
                    place_text(scan, depth).text, length, shape->lengths[depth]);
    return OK;
}

/* Reads the list at the cursor, which lies at that depth, and all the lists inside it. Their
 * numbers go to scan->next, and their lengths are checked and recorded in the tensor's shape. */
static enum status read_list(struct scan *scan, size_t depth)
{
    size_t *length = &scan->place[depth];

    if (!cursor_take(scan->cursor, "["))
        return expected(scan, "a list for", depth);
    *length = 0;
    if (cursor_take(scan->cursor, "]"))
        return check_length(scan, depth, 0);

    if (depth + 1 == scan->tensor->shape.rank) {
        enum decimal_result result =
            decimal_parse_list(&scan->cursor->at, scan->cursor->end, scan->next, length);
        if (result != DECIMAL_OK)
            return bad_number(scan, result);
        scan->next += *length;
    } else {
        do {
            TRY(read_list(scan, depth + 1));
            ++*length;
        } while (cursor_take(scan->cursor, ","));
    }
    if (!cursor_take(scan->cursor, "]"))
        return expected(scan, "a comma or a ] in", depth);
    return check_length(scan, depth, *length);
}

/* Tries the fast reader, and returns whether it succeeded. Only then are the scan's cursor and
 * shape changed. */
static bool read_in_pieces(struct pieces *all, const struct scan *scan, struct workers *workers)
{
    all->shape = scan->tensor->shape;
    all->out = scan->next;
    if (!guess_shape(all) || (scan->tokens_of && all->shape.lengths[all->shape.rank - 1] !=
                                                     request_width(scan->tokens_of)))
        return false;
    workers_share(workers, all->count, read_piece, all);
    if (all->failed)
        return false;
    scan->tensor->shape = all->shape;
    scan->cursor->at = all->whole.end;
    return true;
}

enum status read_numbers(struct json_cursor *cursor, struct request *request,
                         struct array_view *input, bool check_width, struct error *err)
{
    struct shape *shape = &input->shape;
    float *values;

    cursor_peek(cursor);
    shape->rank = 0;
    for (struct json_cursor ahead = *cursor; cursor_take(&ahead, "[");) {
        if (shape->rank == MAX_RANK)
            return fail(err, ERR_INVALID, "%s has more than %d dimensions", input->name, MAX_RANK);
        shape->lengths[shape->rank++] = SIZE_MAX;
    }
    bool is_list = shape->rank > 0;
    struct pieces all = {.whole = is_list ? extent_of_lists(*cursor) : *cursor};
    if (is_list)
        cut_into_pieces(&all, request->workers);

    size_t most = max_size(all.numbers, 1);
    TRY(request_check_size(request, input, most - 1, err));
    TRY(request_hold_input(request, input, most, &values, err));

    struct scan scan = {cursor, input, check_width ? request : NULL, values, .err = err};
    if (is_list)
        return read_in_pieces(&all, &scan, request->workers) ? OK : read_list(&scan, 0);
    enum decimal_result result = decimal_parse(&cursor->at, cursor->end, scan.next);
    return result == DECIMAL_OK ? OK : bad_number(&scan, result);
}
