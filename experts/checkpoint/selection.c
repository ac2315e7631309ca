#include "experts/checkpoint/selection.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

size_t list_layers(const bool flags[MAX_LAYERS], unsigned indexes[MAX_LAYERS])
{
    size_t count = 0;

    for (unsigned i = 0; i < MAX_LAYERS; i++)
        if (flags[i])
            indexes[count++] = i;
    return count;
}

struct ranges layer_ranges(const unsigned *indexes, size_t count)
{
    struct ranges out = {""};
    char *at = out.text;

    for (size_t first = 0, last = 0; first < count; first = ++last) {
        if (at + sizeof ",4294967295-4294967295,..." > out.text + sizeof out.text) {
            sprintf(at, ",...");
            break;
        }
        while (last + 1 < count && indexes[last + 1] == indexes[last] + 1)
            last++;
        at += sprintf(at, "%s%u", first ? "," : "", indexes[first]);
        if (last > first)
            at += sprintf(at, "-%u", indexes[last]);
    }
    return out;
}

/* With the spaces around it. */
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

static bool choose(const struct blueprint *b, size_t first, size_t last, bool chosen[MAX_LAYERS])
{
    bool any = false;

    for (size_t i = first; i <= last; i++) {
        chosen[i] = b->servable[i];
        any |= chosen[i];
    }
    return any;
}

enum status select_layers(const char *text, const struct blueprint *b, bool chosen[MAX_LAYERS],
                          struct error *err)
{
    unsigned servable[MAX_LAYERS];
    struct ranges choices = layer_ranges(servable, list_layers(b->servable, servable));
    const char *at = text;

    if (strcmp(text, "all") == 0) {
        memcpy(chosen, b->servable, sizeof b->servable);
        return OK;
    }
    do {
        unsigned long first, last;
        if (!take_range(&at, &first, &last))
            return fail(err, ERR_USAGE, "--layers %s: expected a list such as 0-15,31, or all",
                        text);
        if (last >= b->layers)
            return fail(err, ERR_USAGE, "--layers %s: there is no layer %lu; choose from %s", text,
                        last, choices.text);
        if (!choose(b, first, last, chosen))
            return fail(err, ERR_USAGE, "--layers %s: layer %lu has no experts; choose from %s",
                        text, first, choices.text);
    } while (*at++ == ',');
    return OK;
}
