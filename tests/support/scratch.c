#include "tests/support/scratch.h"

#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/text.h"
#include "tests/support/test.h"

#define FIXTURES "tests/fixtures/"

static char folder[64];

int scratch_create(void **state)
{
    (void)state;
    snprintf(folder, sizeof folder, "/tmp/moed-test-XXXXXX");
    return mkdtemp(folder) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *place)
{
    (void)file, (void)kind, (void)place;
    return remove(path);
}

int scratch_remove(void **state)
{
    (void)state;
    return nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_path(const char *file)
{
    static char path[PATH_MAX];

    snprintf(path, sizeof path, "%s/%s", folder, file);
    return path;
}

static char *read_whole(const char *path, size_t *size)
{
    struct error err;
    char *bytes = NULL;

    assert_ok(file_read(path, 1 << 24, &bytes, size, &err));
    return bytes;
}

char *scratch_read(const char *file, size_t *size)
{
    return read_whole(scratch_path(file), size);
}

void scratch_write(const char *file, const void *bytes, size_t size)
{
    FILE *out = fopen(scratch_path(file), "wb");

    assert_non_null(out);
    assert_int_equal(fwrite(bytes, 1, size, out), size);
    assert_int_equal(fclose(out), 0);
}

void scratch_copy_file(const char *source, const char *file)
{
    char path[PATH_MAX];
    size_t size = 0;

    snprintf(path, sizeof path, FIXTURES "%s", source);
    char *bytes = read_whole(path, &size);
    scratch_write(file, bytes, size);
    free(bytes);
}

void scratch_copy_fixture(const char *name)
{
    char pattern[PATH_MAX];
    glob_t found;

    snprintf(pattern, sizeof pattern, FIXTURES "%s/*", name);
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *path = found.gl_pathv[i];
        if (!ends_with(path, "/expected.safetensors"))
            scratch_copy_file(path + strlen(FIXTURES), strrchr(path, '/') + 1);
    }
    globfree(&found);
}

void scratch_replace(const char *file, const char *before, const char *after)
{
    size_t size = 0;
    char *bytes = scratch_read(file, &size);
    const char *at = memmem(bytes, size, before, strlen(before));
    FILE *out = fopen(scratch_path(file), "wb");

    assert_true(at && out);
    size_t head = (size_t)(at - bytes);
    fwrite(bytes, 1, head, out);
    fputs(after, out);
    fwrite(at + strlen(before), 1, size - head - strlen(before), out);
    assert_int_equal(fclose(out), 0);
    free(bytes);
}
