/* main.c - picks the command, reads its options, and turns its status into an exit code. */
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "base/version.h"
#include "config/settings.h"
#include "server/commands/commands.h"

enum { EXIT_USAGE = 2 };

struct subcommand {
    const char *name;
    enum command command;
    enum status (*run)(const struct options *options, struct error *err);
    bool needs_model;
    const char *summary;
};

static const struct subcommand commands[] = {
    {"serve", COMMAND_SERVE, serve, false, "Serves MODEL over HTTP; with none, a small demo."},
    {"inspect", COMMAND_INSPECT, inspect, true, "Says what MODEL would serve, in how much memory."},
    {"bench", COMMAND_BENCH, bench, true, "Times MODEL's layers, beside this machine's limits."},
};

static const char about_models[] =
    "MODEL is a Hugging Face folder, a .gguf file, or preset:NAME, such as preset:mixtral-8x7b.\n"
    "OWNER/NAME, or OWNER/NAME:Q4_K_M for one of several GGUFs, is in the Hugging Face cache.\n";

/* Prints `moed --help`: the usage, each command's summary, and what MODEL may be. */
static void describe_commands(void)
{
    printf("moed serves a model's mixture-of-experts layers from CPU memory.\n\n"
           "Usage: moed COMMAND [MODEL] [OPTION]...\n\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        printf("  %-9s %s\n", commands[i].name, commands[i].summary);
    printf("\n%s`moed COMMAND --help` lists the options, and `moed --version` the version.\n",
           about_models);
}

/* Prints one command's --help. */
static void describe(const struct subcommand *entry)
{
    printf("Usage: moed %s %s [OPTION]...\n\n%s\n%s\n", entry->name,
           entry->needs_model ? "MODEL" : "[MODEL]", entry->summary, about_models);
    options_describe(entry->command, stdout);
    printf("\nEach option is also a variable, such as MOED_MAX_BATCH_TOKENS, and so is MOED_MODEL."
           "\nFlag beats environment beats file.\n");
}

static const struct subcommand *find_command(const char *name)
{
    for (size_t i = 0; name && i < COUNT_OF(commands); i++)
        if (strcmp(commands[i].name, name) == 0)
            return &commands[i];
    return NULL;
}

/* Raises the soft limit on open files to the hard limit. The soft limit is commonly 1,024, and a
 * model can have more files than that. */
static void raise_file_limit(void)
{
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

/* Answers --version and --help. Otherwise it parses the options, sets the log's format, raises the
 * limit on open files, and runs the command that arguments name. */
static enum status run(char *const *arguments, struct options *options, struct error *err)
{
    const struct subcommand *entry = find_command(arguments[0]);

    if (mentions(arguments, "--version")) {
        puts("moed " MOED_VERSION);
        return OK;
    }
    if (mentions(arguments, "--help") || mentions(arguments, "-h")) {
        entry ? describe(entry) : describe_commands();
        return OK;
    }
    if (!arguments[0])
        return fail(err, ERR_USAGE, "no command given; try `moed serve`, or `moed --help`");
    if (!entry)
        return fail(err, ERR_USAGE, "unknown command %s; `moed --help` lists them", arguments[0]);

    enum status status = options_parse(entry->command, arguments + 1, environ, options, err);
    log_use(options->log_format); /* also for the report of a bad option */
    TRY(status);
    if (entry->needs_model && !options->engine.model)
        return fail(err, ERR_USAGE, "%s needs a MODEL, such as preset:mixtral-8x7b", entry->name);
    raise_file_limit();
    TRY(entry->run(options, err));
    return fflush(stdout) == 0 && !ferror(stdout)
               ? OK
               : fail(err, ERR_SYSTEM, "cannot write the report");
}

/* Runs the command, and logs its error if it fails. Exits with 0, with 2 for wrong usage, or with 1
 * for any other failure. */
int main(int count, char **arguments)
{
    struct options options = {0};
    struct error err;

    /* Both must come before there are threads. hwloc's plugins find devices, not CPUs, and they
     * would load X11, OpenCL and libxml2 into the process. */
    json_object_seed(0);
    setenv("HWLOC_PLUGINS_PATH", "", 0);
    enum status status = run(arguments + (count > 0), &options, &err);
    options_release(&options);
    if (status != OK)
        log_fatal(err.message);
    log_flush();
    if (status == OK)
        return EXIT_SUCCESS;
    return status == ERR_USAGE ? EXIT_USAGE : EXIT_FAILURE;
}
