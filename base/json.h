/* json.h - building documents with jansson. */
#pragma once

#include <jansson.h>

/* Appends item to array and returns array, taking ownership of both. If either is NULL or memory
 * runs out, it frees both and returns NULL, as json_pack does. So only the finished document needs
 * checking. */
static inline json_t *json_with(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}
