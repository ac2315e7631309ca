/* decimal.h - numbers to and from JSON text, fast enough to keep up with the experts.
 *
 * Both directions expect the default rounding mode, and subnormals not flushed to zero.
 */
#pragma once

#include <stdint.h>

#include "base/compiler.h"

enum decimal_result {
    DECIMAL_OK,
    DECIMAL_SYNTAX,     /* no JSON number starts here: "+1", ".5", "1.", "1e", "01", "NaN" */
    DECIMAL_NOT_FINITE, /* a number, but beyond the largest f32 */
};

/* Reads the number that starts exactly at *cursor, rounded correctly however long it is, and
 * moves *cursor past it. Reads nothing from end on, and needs no terminator. What follows the
 * number is the caller's to judge. On failure, *cursor and *value are left as they were. */
MUST_CHECK enum decimal_result decimal_parse(const char **cursor, const char *end, float *value);

/* Reads numbers with commas and any white space between them, and sets *count. It is faster than a
 * loop. It stops after the first number that no comma follows, and the white space after that. On
 * failure, *cursor is at the text that is not a finite number. values needs room for one more
 * number than the text has commas. */
MUST_CHECK enum decimal_result decimal_parse_list(const char **cursor, const char *end,
                                                  float *values, size_t *count);

enum {
    DECIMAL_MAX_LENGTH = 15, /* of "-1.23456789e-38" and "-0.000123456789" */
    DECIMAL_ROOM = 32,       /* that decimal_print may overwrite */
};

/* Writes a finite value as a short JSON number, and returns the end of it; no terminator follows.
 * The text reads back as value, whether rounded to f32 at once or by way of a double. It always
 * has a point or an exponent, so that clients see a float: "0.1", "-2.0", "1.5e-07". */
char *decimal_print(char text[static DECIMAL_ROOM], float value);

/* Writes count values as decimal_print does, with commas between them, and returns the end. It is
 * faster than a loop. text needs room for count * (DECIMAL_MAX_LENGTH + 1) + DECIMAL_ROOM bytes. */
char *decimal_print_list(char *text, const float *values, size_t count);

enum { DECIMAL_COUNT_ROOM = 24 };

/* Writes a whole number in decimal, with no terminator. Returns the end of the digits. */
char *decimal_print_count(char text[static DECIMAL_COUNT_ROOM], uint64_t count);
