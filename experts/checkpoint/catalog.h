/* catalog.h - a checkpoint's tensors by name, whichever safetensors or GGUF files hold them.
 *
 * Tensors are looked up by key. A key is the tensor's name without words such as "model.", which
 * only wrap the network (see wrappers.h).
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

/* A file that the checkpoint depends on: a weights file, an index or a config. */
struct catalog_file {
    const char *path, *base_name; /* base_name is the end of path */
    bool is_read; /* its header has been parsed, and seen is its status at that time */
    struct stat seen;
    int fd; /* -1 until one of its tensors is used */
    struct catalog_file *next;
};

struct tensor {
    const char *name, *key;
    struct catalog_file *file;
    const char *type_name; /* such as "BF16"; NULL while only an index has named the tensor */
    enum storage storage;  /* STORAGE_COUNT unless the type alone says how to decode it */
    bool used;
    size_t rank, shape[MAX_TENSOR_RANK]; /* of a higher rank, only the first lengths */
    size_t offset, bytes;
};

struct tensor_list {
    struct tensor *items;
    size_t count, capacity;
};

struct catalog {
    struct arena *arena;    /* borrowed; it holds the files and every string */
    const char *path;       /* the file that lists the tensors, or their folder */
    const char *part_error; /* NULL, or why a part of a split GGUF could not be read */
    const char *unindexed;  /* NULL, or the first of a complete set of files that the index omits */
    struct catalog_file *files;
    struct tensor_list tensors; /* sorted by key */
    size_t last_found; /* the next search starts here, since it is mostly for a nearby name */
};

/* To build a catalog: zero it, set its arena, add files or an index's entries, and call
 * catalog_sort. The catalog keeps the paths that it is given. A NULL path is reported as a lack of
 * memory, so that callers need not check the result of path_join. */

/* Reads a file's header now, and adds its tensors. If metadata is NULL, the file is safetensors.
 * Otherwise it is a GGUF, and the object metadata receives its keys. */
MUST_CHECK enum status catalog_add_file(struct catalog *c, const char *path, json_t *metadata,
                                        struct error *err);

/* Passes the bytes of a file that holds no weights, such as a config, to parse. The catalog
 * remembers the file, so that catalog_check_unchanged covers it. */
MUST_CHECK enum status catalog_parse(struct catalog *c, const char *path, file_parser *parse,
                                     void *context, struct error *err);

/* Adds a safetensors file without opening it. Its header is read when one of its tensors is first
 * used, so the file need not exist until then. NULL if memory ran out. */
struct catalog_file *catalog_add_unread_file(struct catalog *c, const char *path);

/* Adds a tensor of which only the name is known, because an index says that the file holds it. */
MUST_CHECK enum status catalog_add_indexed_tensor(struct catalog *c, struct catalog_file *file,
                                                  const char *name, struct error *err);

/* Sorts the tensors by key, which makes the catalog ready for lookups. Fails if it has no tensors,
 * or has one name twice; but an index's repeated entries for the same file are merged. */
MUST_CHECK enum status catalog_sort(struct catalog *c, struct error *err);

/* Closes the files and frees the list of tensors. The rest goes with the arena. */
void catalog_close(struct catalog *c);

/* Fails if a file has changed since the catalog read it. */
MUST_CHECK enum status catalog_check_unchanged(const struct catalog *c, struct error *err);

/* The number of file descriptors that the catalog holds. */
size_t catalog_open_files(const struct catalog *c);

/* The first tensor whose key starts with prefix, or NULL. The catalog remembers the place, to speed
 * up the next search. */
struct tensor *catalog_first(struct catalog *c, const char *prefix);

/* The tensor after this one, if its key starts with prefix too; otherwise NULL. */
struct tensor *catalog_next(const struct catalog *c, const char *prefix, struct tensor *tensor);

/* Whether a tensor has exactly this key. It does not mark the tensor as used. */
bool catalog_has(struct catalog *c, const char *key);

/* Finds the tensor with this key, marks it as used, and makes sure that its file is open and its
 * shape and offset are known. Fails if no tensor has the key, if two have, or if the file is
 * missing or has changed since its header was read. */
MUST_CHECK enum status catalog_use(struct catalog *c, const char *key, const struct tensor **tensor,
                                   struct error *err);

/* Marks every tensor as unused again, for another attempt at reading the model. */
void catalog_forget_uses(struct catalog *c);

/* Always fails, with the message for a tensor that is needed but absent. If a part of a split GGUF
 * could not be read, the message blames that part. */
MUST_CHECK enum status catalog_lacks(struct catalog *c, const char *key, struct error *err);
