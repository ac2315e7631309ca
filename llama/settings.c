#include "llama/settings.h"

#include <stdlib.h>

#include "base/api_key.h"
#include "experts/moed.h"

struct plugin_settings plugin_settings;

/* An environment variable's value, or NULL if it is not set or is empty. */
static const char *variable(const char *name)
{
    const char *text = getenv(name);

    return text && *text ? text : NULL;
}

/* Reads an environment variable into *value, and refuses all but a whole number from least to most.
 * Leaves *value alone if the variable is not set. */
static enum status read_number(const char *name, long least, long most, long *value,
                               struct error *err)
{
    const char *text = variable(name);
    char *end;

    if (!text)
        return OK;
    *value = strtol(text, &end, 10);
    if (*end || *value < least || *value > most)
        return fail(err, ERR_USAGE, "%s must be a whole number from %ld to %ld", name, least, most);
    return OK;
}

/* Fails if the engine refuses the instruction set's name. The engine checks that when it packs, so
 * this packs one weight. */
static enum status check_isa(const char *isa, struct error *err)
{
    const struct moed_tensor one = {
        .type = "F32", .count = 1, .rows = 1, .cols = 1, .data = &(float){1}};
    struct moed_matrices *matrices;
    int status =
        moed_pack(&one, &(struct moed_packing){.isa = isa, .threads = 1}, &matrices, err->message);

    moed_matrices_destroy(matrices);
    return (enum status)status;
}

enum status plugin_settings_read(struct error *err)
{
    static struct api_key key;
    long dense = 1, no_numa = 0, max_mib = 0, wait_seconds = 30;

    TRY(read_number("MOED_DENSE", 0, 1, &dense, err));
    TRY(read_number("MOED_NO_NUMA", 0, 1, &no_numa, err));
    TRY(read_number("MOED_MAX_MIB", 1, 1L << 30, &max_mib, err));
    TRY(read_number("MOED_WAIT", 1, 86400, &wait_seconds, err));
    TRY(api_key_read(&key, variable("MOED_API_KEY"), variable("MOED_API_KEY_FILE"), err));
    plugin_settings = (struct plugin_settings){
        .dense = dense,
        .max_bytes = (size_t)max_mib << 20,
        .no_numa = no_numa,
        .isa = variable("MOED_ISA"),
        .daemon = {.url = variable("MOED_URL"),
                   .ca_file = variable("MOED_CA_FILE"),
                   .api_key = key.length ? key.text : NULL},
        .wait_seconds = wait_seconds,
    };
    return check_isa(plugin_settings.isa, err);
}
