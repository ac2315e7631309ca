/* json_write.h - one array as nested JSON lists. jansson would take longer to print the lists than
 * the experts take to run, and ten times the memory. */
#pragma once

#include "wire/array.h"

/* Prints nested lists in the array's shape, and returns their end. out must have room for
 * printed_bytes. workers may be NULL. */
char *print_numbers(char *out, const struct named_array *array, struct workers *workers);

/* The most bytes that print_numbers can need for an array of this shape. */
size_t printed_bytes(const struct named_array *array);
