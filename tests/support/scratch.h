/* scratch.h - a temporary folder in which a test builds or damages a model. */
#pragma once

#include <stddef.h>

/* A cmocka setup that makes the folder, and a teardown that deletes it. Neither uses state. */
int scratch_create(void **state);
int scratch_remove(void **state);

/* The path of a file in the folder; "" is the folder. It lasts until the next call. */
const char *scratch_path(const char *file);

/* Copies the files of tests/fixtures/NAME into the folder, without the expected results. */
void scratch_copy_fixture(const char *name);

/* Copies one file, such as "mixtral/config.json", from tests/fixtures into the folder. */
void scratch_copy_file(const char *source, const char *file);

/* Returns the contents of a file in the folder, followed by a NUL. The caller frees them. */
char *scratch_read(const char *file, size_t *size);
void scratch_write(const char *file, const void *bytes, size_t size);

/* Edits a file in the folder: the first occurrence of before, which must exist, becomes after. */
void scratch_replace(const char *file, const char *before, const char *after);
