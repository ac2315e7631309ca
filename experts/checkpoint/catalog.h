/* catalog.h - a checkpoint's tensors by name, whichever files and container hold them.
 *
 * Tensors are looked up by key, which is the name without its wrappers (wrappers.h).
 */
#pragma once

#include <jansson.h>

#include "base/arena.h"
#include "base/error.h"
#include "experts/checkpoint/model_file.h"
#include "experts/storage/stored.h"

#define MISSING_FILE \
    "this weights file is missing; download it, or choose --layers that do without it"

enum { MAX_TENSOR_RANK = 4 };

struct catalog_file {
    const char *path, *base_name; /* file is the path's last part */
    bool is_read;                 /* its header has been read, and seen is set */
    struct stat seen;
    int fd; /* -1 until one of its tensors is used */
    struct catalog_file *next;
};

struct tensor {
    const char *name, *key;
    struct catalog_file *file;
    const char *type_name; /* as its container spells it; NULL while only an index has named it */
    enum storage storage;  /* STORAGE_COUNT unless the type alone says what the values are */
    bool used;
    size_t rank, shape[MAX_TENSOR_RANK]; /* a greater rank keeps its first lengths */
    size_t offset, bytes;
};

struct tensor_list {
    struct tensor *items;
    size_t count, capacity;
};

struct catalog {
    struct arena *arena;    /* borrowed; it holds the shards and every string */
    const char *path;       /* the file that lists the tensors, or their folder */
    const char *part_error; /* NULL, or why a part of a split GGUF could not be read */
    const char *unindexed;  /* NULL, or the first of a complete set of files that the index omits */
    struct catalog_file *files;
    struct tensor_list tensors; /* sorted by key */
    size_t last_found; /* where the last search ended, since the next is mostly for a name nearby */
};

/* A catalog starts zeroed but for its arena. It is given files, or an index's promises of what
 * files hold, and then sorted. Paths are kept, and one that is NULL means that memory ran out. */

/* Reads a header now: a GGUF's if there is an object for its metadata, else a safetensors one. */
MUST_CHECK enum status catalog_add_file(struct catalog *c, const char *path, json_t *metadata,
                                        struct error *err);

/* Reads a file that holds no weights, such as a config, and notes it for catalog_check_unchanged.
 */
MUST_CHECK enum status catalog_parse(struct catalog *c, const char *path, file_parser *parse,
                                     void *context, struct error *err);

/* A safetensors file that is not opened until a tensor promised in it is used. */
struct catalog_file *catalog_add_unread_file(struct catalog *c, const char *path);
MUST_CHECK enum status catalog_add_indexed_tensor(struct catalog *c, struct catalog_file *file,
                                                  const char *name, struct error *err);

MUST_CHECK enum status catalog_sort(struct catalog *c, struct error *err);
void catalog_close(struct catalog *c);

/* Fails if a file has changed since the catalog read it. */
MUST_CHECK enum status catalog_check_unchanged(const struct catalog *c, struct error *err);

size_t catalog_open_files(const struct catalog *c);

/* The first tensor whose key starts with prefix, or NULL; then the next such. */
struct tensor *catalog_first(struct catalog *c, const char *prefix);
struct tensor *catalog_next(const struct catalog *c, const char *prefix, struct tensor *tensor);

bool catalog_has(struct catalog *c, const char *key);

/* Marks a tensor as used, and makes sure that its file is open and its fields are filled. Two
 * tensors with this key are an error. */
MUST_CHECK enum status catalog_use(struct catalog *c, const char *key, const struct tensor **tensor,
                                   struct error *err);

/* Marks every tensor as unused again, for another attempt at reading the model. */
void catalog_forget_uses(struct catalog *c);

/* The error for a tensor that should be there. */
MUST_CHECK enum status catalog_lacks(struct catalog *c, const char *key, struct error *err);
