/* json.h - building documents with jansson. */
#pragma once

#include <jansson.h>

/* Appends item, and takes over both. NULL, for want of memory, spreads as it does through
 * json_pack, so only the finished document needs checking. */
static inline json_t *json_with(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}
