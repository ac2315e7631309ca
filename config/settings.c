#include "config/settings.h"

#include <assert.h>
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/text.h"

enum { MAX_FILE_BYTES = 1 << 20, MAX_NAME = 32 };

/* By rising precedence. */
enum source { FROM_DEFAULT, FROM_FILE, FROM_ENVIRONMENT, FROM_FLAG };

/* The text given for each option, and where it came from. Only the text with the highest precedence
 * is kept and converted, so an overridden value may be malformed. */
struct settings {
    const struct option *rows;
    size_t count;
    unsigned command;
    const char *text[MAX_OPTIONS + 1]; /* [count] stands for any row that the table lacks */
    enum source source[MAX_OPTIONS + 1];
};

/* Records text for an option, unless the option has text from a source of higher precedence. */
static void offer(struct settings *settings, size_t row, const char *text, enum source source)
{
    if (source >= settings->source[row]) {
        settings->text[row] = text;
        settings->source[row] = source;
    }
}

/* The row of the option whose name is the first length characters of name, or settings->count if
 * there is none. The command's own row wins. Case does not matter, and '_' is the same as '-'. */
static size_t find(const struct settings *settings, const char *name, size_t length)
{
    char plain[MAX_NAME] = "";
    size_t found = settings->count;

    for (size_t i = 0; length < MAX_NAME && i < length; i++)
        plain[i] = (char)(name[i] == '_' ? '-' : tolower((unsigned char)name[i]));
    for (size_t row = 0; row < settings->count; row++)
        if (strcmp(settings->rows[row].name, plain) == 0 &&
            (found == settings->count || settings->rows[row].commands & settings->command))
            found = row;
    return found;
}

/* Like find, for a whole string. */
static size_t row_of(const struct settings *settings, const char *name)
{
    return find(settings, name, strlen(name));
}

/* Records the flags, given as "--name value", "--name=value" or a bare switch. The one argument
 * that is not a flag goes to the table's first row. Refuses a second such argument, a flag that the
 * command lacks, and a missing value. */
static enum status read_flags(char *const *arguments, struct settings *settings, struct error *err)
{
    for (const char *flag; (flag = *arguments++);) {
        if (flag[0] != '-') {
            if (settings->source[0] == FROM_FLAG)
                return fail(err, ERR_USAGE, "one %s at a time: got both %s and %s",
                            settings->rows[0].name, settings->text[0], flag);
            offer(settings, 0, flag, FROM_FLAG);
            continue;
        }

        size_t length = strcspn(flag, "=");
        size_t row = flag[1] == '-' ? find(settings, flag + 2, length - 2) : settings->count;
        if (row == settings->count || !settings->rows[row].help ||
            !(settings->rows[row].commands & settings->command))
            return fail(err, ERR_USAGE, "unknown option %.*s; --help lists them", (int)length,
                        flag);

        if (flag[length])
            offer(settings, row, flag + length + 1, FROM_FLAG);
        else if (settings->rows[row].type == TYPE_SWITCH)
            offer(settings, row, "true", FROM_FLAG);
        else if (*arguments && !starts_with(*arguments, "--"))
            offer(settings, row, *arguments++, FROM_FLAG);
        else
            return fail(err, ERR_USAGE, "%s needs a value: %s", flag,
                        settings->rows[row].placeholder);
    }
    return OK;
}

/* Records each MOED_* variable that names an option and is not empty, except for the MOED_PORT that
 * Kubernetes sets. */
static void read_environment(char *const *environment, struct settings *settings)
{
    for (const char *entry; (entry = *environment++);) {
        /* Kubernetes sets MOED_PORT=tcp://... for a Service named moed. */
        if (!starts_with(entry, "MOED_") || starts_with(entry, "MOED_PORT=tcp://"))
            continue;

        const char *name = entry + strlen("MOED_");
        size_t length = strcspn(name, "="), row = find(settings, name, length);
        if (row < settings->count && name[length] && name[length + 1])
            offer(settings, row, name + length + 1, FROM_ENVIRONMENT);
    }
}

/* A JSON number or boolean as a string, as it would be typed after a flag; NULL for other
 * values. */
static json_t *as_text(const json_t *value)
{
    if (json_is_boolean(value))
        return json_string(json_is_true(value) ? "true" : "false");
    return json_is_number(value) ? json_sprintf("%.15g", json_number_value(value)) : NULL;
}

/* Records the options in a file that holds a JSON object. *file is the parsed file, which owns
 * their text. A null is skipped. Refuses an unknown or repeated key, the key "config", and a value
 * that is an array or an object. */
static enum status read_file(const char *path, struct settings *settings, json_t **file,
                             struct error *err)
{
    const char *key;
    json_t *value;
    json_error_t problem;
    char *text;
    size_t size;

    if (file_read(path, MAX_FILE_BYTES, &text, &size, err) != OK)
        return ERR_USAGE;
    size_t mark = byte_order_mark(text, size);
    *file = json_loadb(text + mark, size - mark, JSON_REJECT_DUPLICATES, &problem);
    free(text);
    if (!*file)
        return fail(err, ERR_USAGE, "%s:%d:%d: not JSON in UTF-8: %s", path, problem.line,
                    problem.column, problem.text);
    if (!json_is_object(*file))
        return fail(err, ERR_USAGE, "%s must hold an object, such as {\"port\": 8080}", path);

    json_object_foreach (*file, key, value) {
        size_t row = row_of(settings, key);
        if (row == settings->count || row == row_of(settings, "config"))
            return fail(err, ERR_USAGE, "%s: unknown option \"%s\"", path, key);
        if (json_is_null(value))
            continue;
        if (!json_is_string(value) && json_object_set_new(*file, key, as_text(value)) != 0)
            return fail(err, ERR_USAGE, "%s: \"%s\" must be a string, a number or a boolean", path,
                        key);
        offer(settings, row, json_string_value(json_object_get(*file, key)), FROM_FILE);
    }
    return OK;
}

/* The index of text among count words, ignoring case; count if it is none of them. */
static unsigned find_word(const char *text, const char *const *words, unsigned count)
{
    unsigned i = 0;

    while (i < count && strcasecmp(words[i], text) != 0)
        i++;
    return i;
}

/* Parses text into *number, and returns whether it is a number within the option's range. */
static bool is_number_for(const struct option *option, const char *text, double *number)
{
    char *end;

    *number = strtod(text, &end);
    return end != text && !end[strspn(end, " \r\n")] && *number >= option->least &&
           *number <= option->most;
}

/* Parses text into an empty list, and returns whether it is whole numbers within the option's
 * range, with commas between them. */
static bool is_list_for(const struct option *option, const char *text, struct numbers *list)
{
    for (char *end;; text = end + 1) {
        const double number = strtod(text, &end);

        if (end == text || number < option->least || number > option->most ||
            number != floor(number) || list->count == MAX_NUMBERS)
            return false;
        list->values[list->count++] = (unsigned)number;
        list->largest = (unsigned)fmax(list->largest, number);
        if (*end != ',')
            return !end[strspn(end, " \r\n")];
    }
}

/* Parses text as the option's type, checks its range or choices, and stores it in member. Empty
 * text gives a text option its default. On failure, err says only what the option takes, such as
 * "true or false". */
static enum status convert(const struct option *option, const char *text, void *member,
                           struct error *err)
{
    static const char *const truths[] = {"false", "true", "0", "1", "no", "yes", "off", "on"};

    if (option->type == TYPE_TEXT) {
        *(const char **)member = *text ? text : option->fallback;
    } else if (option->type == TYPE_SWITCH) {
        unsigned word = find_word(text, truths, COUNT_OF(truths));
        if (word == COUNT_OF(truths))
            return fail(err, ERR_USAGE, "true or false");
        *(bool *)member = word % 2;
    } else if (option->type == TYPE_NUMBER) {
        double number;
        if (!is_number_for(option, text, &number) || number != floor(number))
            return fail(err, ERR_USAGE, "a whole number from %u to %u", option->least,
                        option->most);
        *(unsigned *)member = (unsigned)number;
    } else if (option->type == TYPE_NUMBERS) {
        if (!is_list_for(option, text, memset(member, 0, sizeof(struct numbers))))
            return fail(err, ERR_USAGE, "up to %d whole numbers from %u to %u, with commas between",
                        MAX_NUMBERS, option->least, option->most);
    } else if (option->type == TYPE_REAL) {
        if (!is_number_for(option, text, member))
            return fail(err, ERR_USAGE, "a number from %u to %u", option->least, option->most);
    } else {
        unsigned word = find_word(text, option->choices, option->most + 1);
        if (word > option->most) {
            error_set(err, "one of %s", option->choices[0]);
            for (unsigned i = 1; i <= option->most; i++)
                error_set(err, "%s, %s", err->message, option->choices[i]);
            return ERR_USAGE;
        }
        *(unsigned *)member = word;
    }
    return OK;
}

/* Completes convert's message with the refused text and the option's name, as a flag, a variable or
 * a key of the file, whichever the user gave. Returns ERR_USAGE. */
static enum status blame(const struct settings *settings, size_t row, struct error *err)
{
    const char *name = settings->rows[row].name, *text = settings->text[row];
    char variable[MAX_NAME] = "";

    if (settings->source[row] == FROM_FLAG)
        return fail(err, ERR_USAGE, "--%s takes %s, not \"%s\"", name, err->message, text);
    if (settings->source[row] == FROM_FILE)
        return fail(err, ERR_USAGE, "%s: \"%s\" takes %s, not \"%s\"",
                    settings->text[row_of(settings, "config")], name, err->message, text);
    for (size_t i = 0; name[i]; i++)
        variable[i] = (char)(name[i] == '-' ? '_' : toupper(name[i]));
    return fail(err, ERR_USAGE, "MOED_%s takes %s, not \"%s\"", variable, err->message, text);
}

/* Forgets an option's text if the option that excludes it came with higher precedence. */
static void drop_if_excluded(struct settings *settings, const struct exclusion *exclusion)
{
    size_t row = row_of(settings, exclusion->name);

    if (settings->source[row_of(settings, exclusion->other)] > settings->source[row])
        settings->text[row] = NULL;
}

enum status settings_parse(const struct option_table *table, unsigned command,
                           char *const *arguments, char *const *environment, void *values,
                           json_t **file, struct error *err)
{
    struct settings settings = {.rows = table->rows, .count = table->count, .command = command};

    assert(table->count <= MAX_OPTIONS);
    TRY(read_flags(arguments, &settings, err));
    read_environment(environment, &settings);
    const char *config = settings.text[row_of(&settings, "config")];
    if (config && *config)
        TRY(read_file(config, &settings, file, err));

    for (size_t i = 0; i < table->exclusion_count; i++)
        drop_if_excluded(&settings, &table->exclusions[i]);
    for (size_t row = 0; row < table->count; row++) {
        const struct option *option = &table->rows[row];
        bool given = settings.text[row] && option->commands & command;
        const char *text = given ? settings.text[row] : option->fallback;
        if (text && convert(option, text, (char *)values + option->offset, err) != OK)
            return blame(&settings, row, err);
    }
    return OK;
}

void settings_describe(const struct option_table *table, unsigned command, FILE *out)
{
    for (const struct option *option = table->rows; option < table->rows + table->count; option++) {
        if (!option->help || !(option->commands & command))
            continue;
        fprintf(out, "  --%s %-*s %s", option->name, 21 - (int)strlen(option->name),
                option->placeholder, option->help);
        if (option->fallback)
            fprintf(out, " (default: %s)", option->fallback);
        fputc('\n', out);
    }
}

bool mentions(char *const *arguments, const char *flag)
{
    while (*arguments && strcmp(*arguments, flag) != 0)
        arguments++;
    return *arguments;
}
