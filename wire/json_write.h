/* json_write.h - one array as nested JSON lists. jansson would take longer to print those than the
 * experts take to run, and ten times the memory. */
#pragma once

#include "wire/array.h"

/* Writes nested lists in the array's shape, and returns their end. out needs printed_bytes. workers
 * may be NULL. */
char *print_numbers(char *out, const struct named_array *array, struct workers *workers);
size_t printed_bytes(const struct named_array *array);
