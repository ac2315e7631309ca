#include "experts/checkpoint/model_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

#define PICKLE "it is a PyTorch pickle, which can run code; convert it to safetensors"
#define PAGE   "it is a web page; download the file itself"
#define UTF_16 "it is UTF-16 text; save it as UTF-8"

/* What people end up with in place of the file that they meant. */
static const struct {
    const char *start, *explanation;
} impostors[] = {
    {"version https://git-lfs", "it is a Git LFS pointer, not the file itself; run `git lfs pull`"},
    {"PK\3\4", PICKLE},
    {"\x80\x02\x8a\x0a", PICKLE},
    {"\x80\x04\x95", PICKLE},
    {"<!DOCTYPE", PAGE},
    {"<!doctype", PAGE},
    {"<html", PAGE},
    {"\xff\xfe{", UTF_16},
};

static bool bytes_start_with(const char *bytes, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && memcmp(bytes, prefix, strlen(prefix)) == 0;
}

static enum status parse_open_file(int fd, file_parser *parse, void *context, struct error *err)
{
    struct stat file;

    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode))
        return fail(err, ERR_INVALID, "not a regular file");
    size_t size = (size_t)file.st_size;
    if (size == 0)
        return fail(err, ERR_INVALID, "the file is empty; is the download complete?");
    void *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (bytes == MAP_FAILED)
        return fail(err, ERR_SYSTEM, "cannot map it: %s", strerror(errno));

    enum status status = parse(bytes, size, context, err);
    for (size_t i = 0; status == ERR_INVALID && i < COUNT_OF(impostors); i++)
        if (bytes_start_with(bytes, size, impostors[i].start))
            error_set(err, "%s", impostors[i].explanation);
    munmap(bytes, size);
    return status;
}

enum status file_parse(const char *path, file_parser *parse, void *context, int *fd,
                       struct error *err)
{
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not hang us */

    if (file < 0) {
        enum status status = errno == ENOENT ? ERR_NOT_FOUND : ERR_SYSTEM;
        return fail(err, status, "%s: %s", path, strerror(errno));
    }
    if (fd)
        *fd = file;
    enum status status = parse_open_file(file, parse, context, err);
    if (status != OK || !fd)
        close(file);
    if (status != OK && fd)
        *fd = -1;
    return status == OK ? OK : fail(err, status, "%s: %s", path, err->message);
}

/* Overwrites the words that Python writes for numbers that JSON lacks, as transformers 5 does. */
static void blank_non_finite(char *text, size_t size)
{
    static const char *const words[] = {"-Infinity", "Infinity", "NaN"};
    bool quoted = false;

    for (size_t at = 0; at < size; at++) {
        if (text[at] == '"')
            quoted = !quoted;
        else if (text[at] == '\\')
            at++;
        for (size_t i = 0; !quoted && at < size && i < COUNT_OF(words); i++) {
            if (bytes_start_with(text + at, size - at, words[i])) {
                memset(text + at, ' ', strlen(words[i]));
                text[at] = '{';
                text[at + 1] = '}';
            }
        }
    }
}

enum status file_parse_json(const void *bytes, size_t size, void *context, struct error *err)
{
    json_t **json = context;
    json_error_t error;

    if (size > (size_t)MAX_JSON_MIB << 20)
        return fail(err, ERR_INVALID, "at over %d MiB, it is too large for a model's JSON",
                    MAX_JSON_MIB);
    char *text = malloc(size);
    if (!text)
        return no_memory_to_open(err);
    memcpy(text, bytes, size);
    blank_non_finite(text, size);
    size_t mark = byte_order_mark(text, size);
    *json = json_loadb(text + mark, size - mark, JSON_DECODE_INT_AS_REAL, &error);
    free(text);

    if (!*json)
        return fail(err, ERR_INVALID, "not valid JSON at line %d, column %d: %s", error.line,
                    error.column, error.text);
    if (!json_is_object(*json)) {
        json_decref(*json);
        *json = NULL;
        return fail(err, ERR_INVALID, "expected a JSON object");
    }
    return OK;
}
