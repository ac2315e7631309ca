#include "server/body/json_text.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/decimal.h"
#include "base/text.h"

enum { MAX_KEY = 1024, EXCERPT = 16 };

struct json_cursor cursor_over(const char *text, size_t size)
{
    return (struct json_cursor){text, text + byte_order_mark(text, size), text + size};
}

static ALWAYS_INLINE const char *skip_space(const char *at, const char *end)
{
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t'))
        at++;
    return at;
}

int cursor_peek(struct json_cursor *cursor)
{
    cursor->at = skip_space(cursor->at, cursor->end);
    return cursor->at < cursor->end ? (unsigned char)*cursor->at : -1;
}

static size_t bytes_left(const struct json_cursor *cursor)
{
    return (size_t)(cursor->end - cursor->at);
}

bool cursor_take(struct json_cursor *cursor, const char *word)
{
    size_t length = strlen(word);

    cursor_peek(cursor);
    if (bytes_left(cursor) < length || memcmp(cursor->at, word, length) != 0)
        return false;
    cursor->at += length;
    return true;
}

/* How much of what comes next to quote in a message. */
static int excerpt_length(const struct json_cursor *cursor)
{
    size_t length = 1, most = min_size(EXCERPT, bytes_left(cursor));

    while (length < most && !strchr(",]}: \t\r\n", cursor->at[length]))
        length++;
    return (int)length;
}

enum status cursor_expected(struct json_cursor *cursor, const char *what, struct error *err)
{
    if (cursor_peek(cursor) < 0)
        return fail(err, ERR_INVALID, "malformed JSON: expected %s, but the body ends", what);
    return fail(err, ERR_INVALID, "malformed JSON at byte %td: expected %s, but found '%.*s'",
                cursor->at - cursor->start, what, excerpt_length(cursor), cursor->at);
}

json_t *cursor_value(struct json_cursor *cursor, size_t limit)
{
    json_error_t problem;

    cursor_peek(cursor);
    json_t *value = json_loadb(cursor->at, min_size(limit, bytes_left(cursor)),
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &problem);
    if (value)
        cursor->at += problem.position;
    return value;
}

enum status cursor_object(struct json_cursor *cursor, member_reader *read_member, void *context,
                          struct error *err)
{
    if (!cursor_take(cursor, "{"))
        return cursor_expected(cursor, "an object", err);
    if (cursor_take(cursor, "}"))
        return OK;
    do {
        json_t *key = cursor_peek(cursor) == '"' ? cursor_value(cursor, MAX_KEY) : NULL;
        if (!key)
            return cursor_expected(cursor, "a key in double quotes", err);
        enum status status = cursor_take(cursor, ":")
                                 ? read_member(context, json_string_value(key), cursor, err)
                                 : cursor_expected(cursor, "a colon", err);
        json_decref(key);
        TRY(status);
    } while (cursor_take(cursor, ","));
    return cursor_take(cursor, "}") ? OK : cursor_expected(cursor, "a comma or a }", err);
}

/* Reading numbers. The first list at each depth sets the length that the others must have. */

struct scan {
    struct json_cursor *cursor;
    struct tensor *tensor;
    const struct layer *layer; /* NULL, or the one whose tokens these are */
    float *next, *end;
    bool skimming; /* finds the tokens' rows, and leaves their numbers for later */
    size_t place[MAX_RANK];
    struct error *err;
};

static size_t count_commas(const char *text, size_t size)
{
    size_t total = 0;

    for (size_t at = 0, block; at < size; at += block) {
        uint8_t count = 0; /* so that a vector holds as many counts as it does characters */
        block = min_size(size - at, 240);
#pragma omp simd reduction(+ : count)
        for (size_t i = 0; i < block; i++)
            count += text[at + i] == ',';
        total += count;
    }
    return total;
}

size_t cursor_numbers_span(const struct json_cursor *cursor)
{
    size_t size = bytes_left(cursor);

    for (const char *stop = "\"}"; *stop; stop++) {
        const char *found = memchr(cursor->at, *stop, size);
        size = found ? (size_t)(found - cursor->at) : size;
    }
    return size;
}

/* No fewer than the numbers in the value at the cursor, since a comma follows each but the last.
 * For a well-formed list it is exact, or one more. */
static size_t most_numbers(const struct json_cursor *cursor)
{
    return count_commas(cursor->at, cursor_numbers_span(cursor)) + 1;
}

struct place_text {
    char text[32 + sizeof(struct shape_text)];
};

/* Such as "tokens[3]". */
static struct place_text place_text(const struct scan *scan, size_t depth)
{
    struct place_text out;
    char *at = stpcpy(out.text, scan->tensor->name);

    for (size_t i = 0; i < depth; i++)
        at += sprintf(at, "[%zu]", scan->place[i]);
    return out;
}

/* Says what was expected at the place of that depth. */
static enum status expected(const struct scan *scan, const char *what, size_t depth)
{
    error_set(scan->err, "%s %s", what, place_text(scan, depth).text);
    return cursor_expected(scan->cursor, scan->err->message, scan->err);
}

static enum status bad_number(const struct scan *scan, enum decimal_result result)
{
    struct json_cursor *cursor = scan->cursor;
    size_t rank = scan->tensor->shape.rank;

    if (result == DECIMAL_SYNTAX)
        return expected(scan, "a finite number for", rank);
    return fail(scan->err, ERR_INVALID, "%s is %.*s, which is not finite in f32",
                place_text(scan, rank).text, excerpt_length(cursor), cursor->at);
}

/* Reads numbers with commas between them, and counts them. */
static enum status read_row(struct scan *scan, size_t *count)
{
    const char *at = scan->cursor->at, *end = scan->cursor->end;
    float *next = scan->next;
    enum decimal_result result;

    while ((result = decimal_parse(&at, end, next)) == DECIMAL_OK) {
        next++;
        at = skip_space(at, end);
        if (at == end || *at != ',')
            break;
        at = skip_space(at + 1, end);
    }
    *count = (size_t)(next - scan->next);
    scan->next = next;
    scan->cursor->at = at;
    return result == DECIMAL_OK ? OK : bad_number(scan, result);
}

/* Takes the row to be a good token, and notes where its text is in the place of its numbers. */
static enum status skim_row(struct scan *scan, size_t *count)
{
    struct json_cursor *cursor = scan->cursor;
    const char *end = memchr(cursor->at, ']', bytes_left(cursor));

    *count = scan->layer->d_model;
    if (!end || *count > (size_t)(scan->end - scan->next))
        return ERR_INVALID;
    memcpy(scan->next, &cursor->at, sizeof cursor->at);
    scan->next += *count;
    cursor->at = end;
    return OK;
}

static enum status check_length(const struct scan *scan, size_t depth, size_t length)
{
    struct shape *shape = &scan->tensor->shape;
    bool innermost = depth + 1 == shape->rank, no_tokens = depth == 0 && length == 0;
    const struct layer *layer = scan->layer;

    if (layer && innermost && length != layer->d_model && !no_tokens)
        return fail(scan->err, ERR_INVALID, "%s has %zu value%s; layer %u takes %zu",
                    place_text(scan, depth).text, length, length == 1 ? "" : "s", layer->index,
                    layer->d_model);
    if (shape->lengths[depth] == SIZE_MAX)
        shape->lengths[depth] = length;
    if (shape->lengths[depth] != length)
        return fail(scan->err, ERR_INVALID, "%s has length %zu, but those before it have %zu",
                    place_text(scan, depth).text, length, shape->lengths[depth]);
    return OK;
}

static enum status read_list(struct scan *scan, size_t depth)
{
    size_t *length = &scan->place[depth];

    if (!cursor_take(scan->cursor, "["))
        return expected(scan, "a list for", depth);
    *length = 0;
    if (cursor_take(scan->cursor, "]"))
        return check_length(scan, depth, 0);

    if (depth + 1 == scan->tensor->shape.rank) {
        TRY((scan->skimming ? skim_row : read_row)(scan, length));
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

struct skimmed {
    struct scan scan;
    size_t tokens, pieces;
    atomic_bool failed;
};

static void read_skimmed(void *context, size_t piece)
{
    struct skimmed *all = context;
    struct json_cursor row = *all->scan.cursor;
    struct scan scan = all->scan;
    size_t width = scan.layer->d_model, first = all->tokens * piece / all->pieces, count;
    struct error ignored;

    scan.cursor = &row;
    scan.err = &ignored;
    scan.next = (float *)scan.tensor->buffer.bytes + first * width;
    for (size_t t = first; t < all->tokens * (piece + 1) / all->pieces && !all->failed; t++) {
        memcpy(&row.at, scan.next, sizeof row.at);
        size_t size = (size_t)((const char *)rawmemchr(row.at, ']') - row.at);
        if (count_commas(row.at, size) + 1 != width || read_row(&scan, &count) != OK ||
            *row.at != ']')
            all->failed = true;
    }
}

/* Reads well-formed tokens with the workers' help. It gives no reason for failing. */
static bool read_tokens_together(struct scan scan, struct workers *workers)
{
    struct json_cursor start = *scan.cursor;
    struct shape unknown = scan.tensor->shape;
    float *first = scan.next;

    scan.skimming = true;
    if (read_list(&scan, 0) == OK) {
        size_t numbers = (size_t)(scan.next - first);
        struct skimmed all = {scan, numbers / scan.layer->d_model, pieces_for(numbers), false};
        workers_share(workers, all.pieces, read_skimmed, &all);
        if (!all.failed)
            return true;
    }
    *scan.cursor = start;
    scan.tensor->shape = unknown;
    return false;
}

enum status cursor_numbers(struct json_cursor *cursor, struct request *request,
                           struct tensor *input, bool check_width, struct error *err)
{
    struct shape *shape = &input->shape;

    cursor_peek(cursor);
    shape->rank = 0;
    for (struct json_cursor ahead = *cursor; cursor_take(&ahead, "[");) {
        if (shape->rank == MAX_RANK)
            return fail(err, ERR_INVALID, "%s has more than %d dimensions", input->name, MAX_RANK);
        shape->lengths[shape->rank++] = SIZE_MAX;
    }

    size_t most = shape->rank ? most_numbers(cursor) : 1;
    TRY(request_check_size(request, input, most - 1, err));
    TRY(buffer_take(&input->buffer, request->budget, most * sizeof(float), FOR_WORK, err));
    input->data = input->buffer.bytes;
    input->dtype = DTYPE_F32;

    float *numbers = (float *)input->buffer.bytes;
    struct scan scan = {cursor,  input,          check_width ? request->layer : NULL,
                        numbers, numbers + most, .err = err};
    bool may_skim = scan.layer && scan.layer->d_model * sizeof(float) >= sizeof cursor->at;
    if (shape->rank && may_skim && read_tokens_together(scan, request->workers))
        return OK;
    if (shape->rank)
        return read_list(&scan, 0);
    enum decimal_result result = decimal_parse(&cursor->at, cursor->end, scan.next);
    return result == DECIMAL_OK ? OK : bad_number(&scan, result);
}
