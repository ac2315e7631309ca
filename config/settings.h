/* settings.h - fills a struct from flags, MOED_* variables and a JSON file, as a table directs.
 *
 * Flag beats environment beats file. The file is the one that the row "config" names, if any.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

#include "base/error.h"
#include "config/numbers.h"

enum { MAX_OPTIONS = 64 };

enum type { TYPE_SWITCH, TYPE_NUMBER, TYPE_NUMBERS, TYPE_REAL, TYPE_TEXT, TYPE_CHOICE };

struct option {
    const char *name;        /* two rows may have the same, if they are for different commands */
    const char *placeholder; /* stands for the value in --help */
    unsigned commands;
    const char *fallback; /* the default, as a user would type it */
    const char *help;     /* without one, the option is not a flag */

    enum type type;
    size_t offset; /* of a bool, an unsigned, a struct numbers, a double or a string */
    unsigned least, most;
    const char *const *choices; /* [most + 1] */
};

/* A table's row ends with one of these. The table's file must define AT(member) as the offset of a
 * member in its own struct. */
#define SWITCH(member)               TYPE_SWITCH, AT(member), 0, 0, NULL
#define NUMBER(member, least, most)  TYPE_NUMBER, AT(member), least, most, NULL
#define NUMBERS(member, least, most) TYPE_NUMBERS, AT(member), least, most, NULL
#define REAL(member, least, most)    TYPE_REAL, AT(member), least, most, NULL
#define TEXT(member)                 TYPE_TEXT, AT(member), 0, 0, NULL
#define CHOICE(member, names)        TYPE_CHOICE, AT(member), 0, COUNT_OF(names) - 1, names

/* Two options that are mutually exclusive. The option name is dropped if the option other comes
 * from a source of higher precedence, such as a flag against a variable. */
struct exclusion {
    const char *name, *other;
};

struct option_table {
    const struct option *rows; /* the first takes the argument that is not a flag */
    size_t count;              /* at most MAX_OPTIONS */
    const struct exclusion *exclusions;
    size_t exclusion_count;
};

/* Sets each member of values whose option is given or has a default. arguments and environment end
 * with NULL. An option that belongs to other commands is refused as a flag, and ignored elsewhere.
 * Every failure is ERR_USAGE. If a file was read, *file owns the strings that came from it, and the
 * caller releases it whatever the result. */
MUST_CHECK enum status settings_parse(const struct option_table *table, unsigned command,
                                      char *const *arguments, char *const *environment,
                                      void *values, json_t **file, struct error *err);

/* Prints a line for each of the command's flags, with its help and its default, for --help. */
void settings_describe(const struct option_table *table, unsigned command, FILE *out);

/* Whether a flag is among the arguments. It finds --help even if the other arguments are wrong. */
bool mentions(char *const *arguments, const char *flag);
