/* json_text.h - walks a JSON body without building a tree, and reads and prints its arrays of
 * numbers. For those, jansson would take longer than the experts, and ten times the memory. */
#pragma once

#include "server/body/request.h"

enum { PIECE_NUMBERS = 8192, MAX_PIECES = 64 };

/* Into how many pieces to cut that many numbers, for the workers to share. */
static inline size_t pieces_for(size_t numbers)
{
    return min_size(numbers / PIECE_NUMBERS + 1, MAX_PIECES);
}

struct json_cursor {
    const char *start, *at, *end;
};

/* Skips a byte-order mark. */
struct json_cursor cursor_over(const char *text, size_t size);

/* Skips white space, and returns the next byte, or -1 at the end. */
int cursor_peek(struct json_cursor *cursor);

/* Moves past white space and then word, such as "," or "null", if that comes next. */
bool cursor_take(struct json_cursor *cursor, const char *word);

/* ERR_INVALID, saying what was expected and what was found where. */
MUST_CHECK enum status cursor_expected(struct json_cursor *cursor, const char *what,
                                       struct error *err);

/* Has jansson read a value of at most limit bytes. NULL if there is none. */
json_t *cursor_value(struct json_cursor *cursor, size_t limit);

/* Reads the value of the member called key. */
typedef enum status member_reader(void *context, const char *key, struct json_cursor *cursor,
                                  struct error *err);

MUST_CHECK enum status cursor_object(struct json_cursor *cursor, member_reader *read_member,
                                     void *context, struct error *err);

/* Reads a number, or evenly nested lists of them, into one of the request's inputs. With
 * check_width, every innermost list must be as long as a token. */
MUST_CHECK enum status cursor_numbers(struct json_cursor *cursor, struct request *request,
                                      struct tensor *input, bool check_width, struct error *err);

/* The bytes before the next '"' or '}', within which any numbers at the cursor must end. */
size_t cursor_numbers_span(const struct json_cursor *cursor);

/* Writes nested lists in the result's shape, and returns their end. out needs printed_bytes. */
char *print_numbers(char *out, const struct result *result, struct workers *workers);
size_t printed_bytes(const struct result *result);
