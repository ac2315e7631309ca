#include "config/options.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/log.h"
#include "base/resources.h"
#include "base/text.h"

enum { MAX_FILE_BYTES = 1 << 20, MAX_NAME = 32, DAY = 86400 };

enum type { TYPE_SWITCH, TYPE_NUMBER, TYPE_TEXT, TYPE_CHOICE };

struct option {
    const char *name;
    const char *placeholder; /* stands for the value in --help */
    unsigned commands;
    const char *fallback; /* the default, as a user would type it */
    const char *help;     /* without one, the option is not a flag */

    enum type type;
    size_t offset; /* in struct options, of a bool, an unsigned or a string */
    unsigned least, most;
    const char *const *choices; /* [most + 1] */
};

#define AT(member)                  offsetof(struct options, member)
#define SWITCH(member)              TYPE_SWITCH, AT(member), 0, 0, NULL
#define NUMBER(member, least, most) TYPE_NUMBER, AT(member), least, most, NULL
#define TEXT(member)                TYPE_TEXT, AT(member), 0, 0, NULL
#define CHOICE(member, names)       TYPE_CHOICE, AT(member), 0, COUNT_OF(names) - 1, names

enum {
    SERVE = COMMAND_SERVE,
    INSPECT = COMMAND_INSPECT,
    BENCH = COMMAND_BENCH,
    ALL = SERVE | INSPECT | BENCH,
};

// clang-format off
static const struct option table[] = {
    {"model", "MODEL", ALL, NULL, NULL, TEXT(checkpoint.model)},
    {"layers", "LIST", ALL, NULL,
     "layers to load, such as 0-15,31 (default: all; of a preset, one)", TEXT(checkpoint.layers)},
    {"weights", "FORMAT", ALL, "stored",
     "stored, or convert while loading: f32, bf16, q8 or q4", CHOICE(weights, weights_names)},
    {"random-weights", "", ALL, NULL,
     "seeded random weights in the shape of any config.json", SWITCH(checkpoint.random_weights)},
    {"threads", "N", ALL, NULL,
     "compute threads (default: the CPUs that moed may use)", NUMBER(threads, 1, 4096)},
    {"isa", "NAME", ALL, "auto",
     "cap on the instruction set: portable, avx2, avx512, neon, ...", TEXT(isa)},
    {"max-batch-tokens", "N", ALL, "512",
     "tokens in one pass over the weights", NUMBER(max_batch_tokens, 1, 1 << 16)},

    {"host", "ADDRESS", SERVE, "127.0.0.1", "IPv4 or IPv6 address to listen on", TEXT(host)},
    {"port", "N", SERVE, "8080", "port to listen on; 0 picks a free one", NUMBER(port, 0, 65535)},
    {"unix", "PATH", SERVE, NULL, "listen on a Unix socket instead", TEXT(unix_path)},
    {"tls-cert", "FILE", SERVE, NULL, "serve HTTPS with this PEM certificate", TEXT(tls_cert)},
    {"tls-key", "FILE", SERVE, NULL, "the certificate's PEM private key", TEXT(tls_key)},
    {"api-key", "KEY", SERVE, NULL, NULL, TEXT(api_key)}, /* any user can read a process's flags */
    {"api-key-file", "FILE", SERVE, NULL,
     "require the key in this file, as MOED_API_KEY does", TEXT(api_key_file)},
    {"no-auth", "", SERVE, NULL, "allow listening beyond loopback with no key", SWITCH(no_auth)},

    {"max-body-mb", "MIB", SERVE, "256", "largest request body", NUMBER(max_body_mb, 1, 1 << 14)},
    {"max-queue-tokens", "N", SERVE, "65536",
     "most tokens waiting to run", NUMBER(max_queue_tokens, 1, 1 << 24)},
    {"max-buffer-mb", "MIB", SERVE, NULL,
     "memory for all bodies and replies (default: up to 8 largest bodies)",
     NUMBER(max_buffer_mb, 1, 1 << 20)},
    {"max-connections", "N", SERVE, "8192",
     "open connections; more wait their turn", NUMBER(max_connections, 1, 1 << 20)},
    {"header-seconds", "S", SERVE, "10",
     "time for a request's headers to arrive", NUMBER(header_seconds, 1, DAY)},
    {"transfer-seconds", "S", SERVE, "120",
     "time for a body to arrive, or a reply to leave", NUMBER(transfer_seconds, 1, DAY)},
    {"idle-seconds", "S", SERVE, "120",
     "time for which an unused connection stays open", NUMBER(idle_seconds, 1, DAY)},
    {"drain-seconds", "S", SERVE, "8",
     "time that queued work may take after SIGTERM", NUMBER(drain_seconds, 0, DAY)},

    {"log-format", "FORMAT", SERVE, "text", "text or json", CHOICE(log_format, log_format_names)},
    {"log-requests", "", SERVE, NULL, "log every call, not only errors", SWITCH(log_requests)},
    {"config", "FILE", ALL, NULL, "JSON object with any of these options", TEXT(config)},
};
// clang-format on

/* By rising precedence. */
enum source { FROM_DEFAULT, FROM_FILE, FROM_ENVIRONMENT, FROM_FLAG };

/* What each row was told, before it is converted. Only the winner needs to make sense. */
struct settings {
    const char *text[COUNT_OF(table)];
    enum source source[COUNT_OF(table)];
};

static void offer(struct settings *settings, size_t row, const char *text, enum source source)
{
    if (source >= settings->source[row]) {
        settings->text[row] = text;
        settings->source[row] = source;
    }
}

/* The row, or COUNT_OF(table). Case does not matter, and '_' is '-'. */
static size_t find(const char *name, size_t length)
{
    char plain[MAX_NAME] = "";
    size_t row = 0;

    for (size_t i = 0; length < MAX_NAME && i < length; i++)
        plain[i] = (char)(name[i] == '_' ? '-' : tolower((unsigned char)name[i]));
    while (row < COUNT_OF(table) && strcmp(table[row].name, plain) != 0)
        row++;
    return row;
}

static size_t row_of(const char *name)
{
    return find(name, strlen(name));
}

static enum status read_flags(enum command command, char *const *arguments,
                              struct settings *settings, struct error *err)
{
    size_t model = row_of("model");

    for (const char *flag; (flag = *arguments++);) {
        if (flag[0] != '-') {
            if (settings->source[model] == FROM_FLAG)
                return fail(err, ERR_USAGE, "one model at a time: got both %s and %s",
                            settings->text[model], flag);
            offer(settings, model, flag, FROM_FLAG);
            continue;
        }

        size_t length = strcspn(flag, "=");
        size_t row = flag[1] == '-' ? find(flag + 2, length - 2) : COUNT_OF(table);
        if (row == COUNT_OF(table) || !table[row].help || !(table[row].commands & command))
            return fail(err, ERR_USAGE, "unknown option %.*s; --help lists them", (int)length,
                        flag);

        if (flag[length])
            offer(settings, row, flag + length + 1, FROM_FLAG);
        else if (table[row].type == TYPE_SWITCH)
            offer(settings, row, "true", FROM_FLAG);
        else if (*arguments && !starts_with(*arguments, "--"))
            offer(settings, row, *arguments++, FROM_FLAG);
        else
            return fail(err, ERR_USAGE, "%s needs a value: %s", flag, table[row].placeholder);
    }
    return OK;
}

static void read_environment(char *const *environment, struct settings *settings)
{
    for (const char *entry; (entry = *environment++);) {
        /* Kubernetes sets MOED_PORT=tcp://... for a Service named moed. */
        if (!starts_with(entry, "MOED_") || starts_with(entry, "MOED_PORT=tcp://"))
            continue;

        const char *name = entry + strlen("MOED_");
        size_t length = strcspn(name, "="), row = find(name, length);
        if (row < COUNT_OF(table) && name[length] && name[length + 1])
            offer(settings, row, name + length + 1, FROM_ENVIRONMENT);
    }
}

/* A number or a boolean, as it would be typed after a flag. */
static json_t *as_text(const json_t *value)
{
    if (json_is_boolean(value))
        return json_string(json_is_true(value) ? "true" : "false");
    return json_is_number(value) ? json_sprintf("%.15g", json_number_value(value)) : NULL;
}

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
        size_t row = row_of(key);
        if (row == COUNT_OF(table) || row == row_of("config"))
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

/* The place of text among count words, or count. */
static unsigned find_word(const char *text, const char *const *words, unsigned count)
{
    unsigned i = 0;

    while (i < count && strcasecmp(words[i], text) != 0)
        i++;
    return i;
}

/* On failure, err says what the option takes. */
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
        char *end;
        double number = strtod(text, &end);
        if (end == text || end[strspn(end, " \r\n")] || number != floor(number) ||
            number < option->least || number > option->most)
            return fail(err, ERR_USAGE, "a whole number from %u to %u", option->least,
                        option->most);
        *(unsigned *)member = (unsigned)number;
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

/* Puts the option's name, spelled as the user did, before convert's complaint. */
static enum status blame(const struct settings *settings, size_t row, struct error *err)
{
    const char *name = table[row].name, *text = settings->text[row];
    char variable[MAX_NAME] = "";

    if (settings->source[row] == FROM_FLAG)
        return fail(err, ERR_USAGE, "--%s takes %s, not \"%s\"", name, err->message, text);
    if (settings->source[row] == FROM_FILE)
        return fail(err, ERR_USAGE, "%s: \"%s\" takes %s, not \"%s\"",
                    settings->text[row_of("config")], name, err->message, text);
    for (size_t i = 0; name[i]; i++)
        variable[i] = (char)(name[i] == '-' ? '_' : toupper(name[i]));
    return fail(err, ERR_USAGE, "MOED_%s takes %s, not \"%s\"", variable, err->message, text);
}

/* Precedence also holds between two options that answer the same question. */
static void yield(struct settings *settings, const char *name, const char *rival)
{
    if (settings->source[row_of(rival)] > settings->source[row_of(name)])
        settings->text[row_of(name)] = NULL;
}

enum status options_parse(enum command command, char *const *arguments, char *const *environment,
                          struct options *options, struct error *err)
{
    struct settings settings = {0};

    *options = (struct options){0};
    TRY(read_flags(command, arguments, &settings, err));
    read_environment(environment, &settings);
    const char *config = settings.text[row_of("config")];
    if (config && *config)
        TRY(read_file(config, &settings, &options->file, err));

    yield(&settings, "unix", "host");
    yield(&settings, "unix", "port");
    yield(&settings, "api-key", "api-key-file");
    yield(&settings, "api-key-file", "api-key");
    for (size_t row = 0; row < COUNT_OF(table); row++) {
        const struct option *option = &table[row];
        bool given = settings.text[row] && option->commands & command;
        const char *text = given ? settings.text[row] : option->fallback;
        if (text && convert(option, text, (char *)options + option->offset, err) != OK)
            return blame(&settings, row, err);
    }

    if (options->api_key && options->api_key_file)
        return fail(err, ERR_USAGE, "give an API key or a key file, not both");
    if (!options->tls_cert != !options->tls_key)
        return fail(err, ERR_USAGE, "--tls-cert and --tls-key go together");
    if (!options->threads)
        options->threads = usable_cpus("");
    return OK;
}

void options_release(struct options *options)
{
    json_decref(options->file);
}

void options_describe(enum command command, FILE *out)
{
    for (const struct option *option = table; option < table + COUNT_OF(table); option++) {
        if (!option->help || !(option->commands & command))
            continue;
        fprintf(out, "  --%s %-*s %s", option->name, 21 - (int)strlen(option->name),
                option->placeholder, option->help);
        if (option->fallback)
            fprintf(out, " (default: %s)", option->fallback);
        fputc('\n', out);
    }
}
