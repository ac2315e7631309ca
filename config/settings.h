/* settings.h - fills a struct from flags, MOED_* variables and a JSON file, as a table directs.
 *
 * Flag beats environment beats file. The file is the one that the row "config" names, if any.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

#include "base/error.h"

enum { MAX_OPTIONS = 64 };

enum type { TYPE_SWITCH, TYPE_NUMBER, TYPE_REAL, TYPE_TEXT, TYPE_CHOICE };

struct option {
    const char *name;
    const char *placeholder; /* stands for the value in --help */
    unsigned commands;
    const char *fallback; /* the default, as a user would type it */
    const char *help;     /* without one, the option is not a flag */

    enum type type;
    size_t offset; /* of a bool, an unsigned, a double or a string */
    unsigned least, most;
    const char *const *choices; /* [most + 1] */
};

/* These end a row. Its file defines AT(member), the offset in its own struct. */
#define SWITCH(member)              TYPE_SWITCH, AT(member), 0, 0, NULL
#define NUMBER(member, least, most) TYPE_NUMBER, AT(member), least, most, NULL
#define REAL(member, least, most)   TYPE_REAL, AT(member), least, most, NULL
#define TEXT(member)                TYPE_TEXT, AT(member), 0, 0, NULL
#define CHOICE(member, names)       TYPE_CHOICE, AT(member), 0, COUNT_OF(names) - 1, names

/* Where two options answer the same question, one is dropped if its rival has precedence. */
struct rivalry {
    const char *name, *rival;
};

struct option_table {
    const struct option *rows; /* the first takes the argument that is not a flag */
    size_t count;              /* at most MAX_OPTIONS */
    const struct rivalry *rivalries;
    size_t rivalry_count;
};

/* Sets the members of values that are given or have a default. Both lists end with NULL. Rows of
 * other commands are refused as flags, and ignored elsewhere. Every failure is ERR_USAGE.
 * *file, if a file was read, owns the text that came from it, whatever the result. */
MUST_CHECK enum status settings_parse(const struct option_table *table, unsigned command,
                                      char *const *arguments, char *const *environment,
                                      void *values, json_t **file, struct error *err);

/* Lists the command's flags, for --help. */
void settings_describe(const struct option_table *table, unsigned command, FILE *out);

/* Whether the flag is among the arguments, as --help may be whatever else is wrong with them. */
bool mentions(char *const *arguments, const char *flag);
