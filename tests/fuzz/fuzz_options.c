/* Options. An input is an option file, and after a line "%", flags or variables, one to a line. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "config/options.h"
#include "tests/fuzz/harness.h"

enum { MAX_LINES = 16 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size), *lines = strstr(text, "\n%\n");
    char *flags[MAX_LINES + 2] = {0}, *variables[MAX_LINES + 1] = {0}, config[64];
    size_t file_size = lines ? (size_t)(lines - text) : size, flag_count = 0, variable_count = 0;
    int file = memfd_create("options", 0);
    struct options options;
    struct error err;

    require(write(file, data, file_size) == (ssize_t)file_size);
    lines = lines ? lines + strlen("\n%\n") : NULL;
    for (char *line; flag_count + variable_count < MAX_LINES && (line = strsep(&lines, "\n"));)
        *(starts_with(line, "MOED") ? &variables[variable_count++] : &flags[flag_count++]) = line;

    /* The last flag wins, so no other file is ever opened. */
    snprintf(config, sizeof config, "--config=/proc/self/fd/%d", file);
    flags[flag_count] = config;
    enum status status = options_parse(COMMAND_SERVE, flags, variables, &options, &err);
    if (status == OK)
        require(options.threads >= 1 && options.port <= 65535 &&
                options.engine.weights < MOED_WEIGHTS_COUNT && strlen(options.host) > 0 &&
                options.max_queue_tokens >= 1);
    else
        make_printable(err.message);

    options_release(&options);
    close(file);
    free(text);
    return 0;
}
