#include "experts/checkpoint/model_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"

#define PICKLE "it is a PyTorch pickle, which can run code; convert it to safetensors"
#define PAGE   "it is a web page; download the file itself"
#define UTF_16 "it is UTF-16 text; save it as UTF-8"

/* The first bytes of files that people often have in place of the file that they meant. */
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

/* Maps the file for as long as parse runs on it; *file gets its status. Fails if it is empty or no
 * regular file. If parse finds it invalid and it begins like one of the impostors, the message says
 * what the file really is. */
static enum status parse_open_file(int fd, file_parser *parse, void *context, struct stat *file,
                                   struct error *err)
{
    if (fstat(fd, file) != 0 || !S_ISREG(file->st_mode))
        return fail(err, ERR_INVALID, "not a regular file");
    size_t size = (size_t)file->st_size;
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

/* Always fails: with ERR_INVALID if path is a link that leads nowhere, else with ERR_NOT_FOUND. */
static enum status explain_absence(const char *path, struct error *err)
{
    char target[PATH_MAX];
    ssize_t length = readlink(path, target, sizeof target);

    if (length < 0)
        return fail(err, ERR_NOT_FOUND, "%s: %s", path, strerror(ENOENT));
    return fail(err, ERR_INVALID,
                "%s: it is a link to %.*s, which does not exist; a snapshot in the hub's cache "
                "holds only links, so mount the whole cache, copy the snapshot with `cp -rL`, or "
                "use `hf download --local-dir`",
                path, (int)length, target);
}

enum status file_open(const char *path, int *fd, struct error *err)
{
    *fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* so that opening a FIFO cannot hang */

    if (*fd >= 0)
        return OK;
    if (errno == ENOENT)
        return explain_absence(path, err);
    if (errno == EMFILE)
        return fail(err, ERR_SYSTEM,
                    "%s: the chosen layers are in more files than `ulimit -n` lets moed open; "
                    "raise that limit, or choose fewer --layers",
                    path);
    return fail(err, ERR_SYSTEM, "%s: %s", path, strerror(errno));
}

enum status file_parse(const char *path, file_parser *parse, void *context, struct stat *seen,
                       struct error *err)
{
    struct stat file;
    int fd;

    TRY(file_open(path, &fd, err));
    enum status status = parse_open_file(fd, parse, context, &file, err);
    close(fd);
    if (status != OK)
        return fail(err, status, "%s: %s", path, err->message);
    if (seen)
        *seen = file;
    return OK;
}

static bool is_same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* A writer can put the modification time back, as `rsync -t` does, but not the change time. The
 * change time also reveals another file that was renamed into this one's place. */
enum status file_check_unchanged(const char *path, const struct stat *seen, struct error *err)
{
    struct stat now;

    if (stat(path, &now) == 0 && now.st_size == seen->st_size &&
        is_same_time(now.st_mtim, seen->st_mtim) && is_same_time(now.st_ctim, seen->st_ctim))
        return OK;
    return fail(err, ERR_INVALID,
                "%s: the file changed while the model was loading; start again once nothing is "
                "downloading, copying or saving it",
                path);
}

/* Overwrites each unquoted Infinity, -Infinity and NaN with {} and spaces. Python writes these
 * words, so transformers' configs may have them, but they are not JSON. */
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
