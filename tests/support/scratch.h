/* scratch.h - a temporary folder in which a test builds or damages a model. */
#pragma once

#include <stddef.h>

/* A cmocka setup and teardown. They leave the test's state alone. */
int scratch_create(void **state);
int scratch_remove(void **state);

/* The path of a file in the folder; "" is the folder. It lasts until the next call. */
const char *scratch_path(const char *file);

/* Copies the files of tests/fixtures/NAME, without the expected results. */
void scratch_copy_fixture(const char *name);

/* Copies one file, such as "mixtral/config.json", from tests/fixtures. */
void scratch_copy_file(const char *source, const char *file);

/* Free the result, which has a NUL after its size bytes. */
char *scratch_read(const char *file, size_t *size);
void scratch_write(const char *file, const void *bytes, size_t size);

/* Replaces the first occurrence, which must exist. */
void scratch_replace(const char *file, const char *before, const char *after);
