#include "experts/checkpoint/selection.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

size_t list_layers(const bool flags[MOED_MAX_LAYERS], unsigned indexes[MOED_MAX_LAYERS])
{
    size_t count = 0;

    for (unsigned i = 0; i < MOED_MAX_LAYERS; i++)
        if (flags[i])
            indexes[count++] = i;
    return count;
}

/* Reads a decimal number, and moves *text past it and the spaces around it. False if absent. */
static bool take_number(const char **text, unsigned long *number)
{
    char *end;

    *text += strspn(*text, " ");
    if (!isdigit((unsigned char)**text))
        return false;
    *number = strtoul(*text, &end, 10);
    *text = end + strspn(end, " ");
    return true;
}

/* Reads "N" or "N-M", and leaves *text at the comma or the end that must follow. False if the text
 * is anything else, or the range runs backwards. */
static bool take_range(const char **text, unsigned long *first, unsigned long *last)
{
    if (!take_number(text, first))
        return false;
    *last = *first;
    if (**text == '-') {
        ++*text;
        if (!take_number(text, last))
            return false;
    }
    return *first <= *last && (**text == ',' || **text == '\0');
}

/* Chooses the servable layers from first to last, inclusive. False if there is none. */
static bool choose(const struct model_config *config, size_t first, size_t last,
                   bool chosen[MOED_MAX_LAYERS])
{
    bool any = false;

    for (size_t i = first; i <= last; i++) {
        chosen[i] = config->servable[i];
        any |= chosen[i];
    }
    return any;
}

enum status select_layers(const char *text, const struct model_config *config,
                          bool chosen[MOED_MAX_LAYERS], struct error *err)
{
    unsigned servable[MOED_MAX_LAYERS];
    struct ranges choices = layer_ranges(servable, list_layers(config->servable, servable));
    const char *at = text;

    if (strcmp(text, "all") == 0) {
        memcpy(chosen, config->servable, sizeof config->servable);
        return OK;
    }
    do {
        unsigned long first, last;
        if (!take_range(&at, &first, &last))
            return fail(err, ERR_USAGE, "--layers %s: expected a list such as 0-15,31, or all",
                        text);
        if (last >= config->layers)
            return fail(err, ERR_USAGE, "--layers %s: there is no layer %lu; choose from %s", text,
                        last, choices.text);
        if (!choose(config, first, last, chosen))
            return fail(err, ERR_USAGE, "--layers %s: layer %lu has no experts; choose from %s",
                        text, first, choices.text);
    } while (*at++ == ',');
    return OK;
}
