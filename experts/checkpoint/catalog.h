/* catalog.h - a checkpoint's tensors by name, whichever files and container hold them. */
#pragma once

#include <jansson.h>

#include "base/arena.h"
#include "base/error.h"
#include "experts/formats/stored.h"

enum { MAX_RANK = 4 };

struct shard {
    const char *path;
    int fd; /* -1 until its header has been read */
    struct shard *next;
};

struct tensor {
    const char *name;
    struct shard *shard;
    const char *type_name; /* as its container spells it; NULL while only an index has named it */
    enum storage storage;  /* STORAGE_COUNT unless the type alone says what the values are */
    bool used;
    size_t rank, shape[MAX_RANK]; /* a greater rank keeps its first lengths */
    size_t offset, bytes;
};

struct tensor_list {
    struct tensor *items;
    size_t count, capacity;
};

struct catalog {
    struct arena *arena; /* borrowed; it holds the shards and every string */
    const char *path;    /* the file that lists the tensors, or their folder */
    const char *absent;  /* a part of a split GGUF that is not there, if any */
    struct shard *shards;
    struct tensor_list tensors; /* sorted by name */
};

/* Each fills a catalog that is zeroed but for its arena. Call catalog_close even if it fails.
 *
 * A folder's index is believed until catalog_use needs a shard, so the others may be absent.
 * path may be any part of a split GGUF, and metadata receives the keys of the first. */
MUST_CHECK enum status catalog_open_folder(struct catalog *c, const char *folder,
                                           struct error *err);
MUST_CHECK enum status catalog_open_gguf(struct catalog *c, const char *path, json_t *metadata,
                                         struct error *err);
void catalog_close(struct catalog *c);

/* The length of path without its ".gguf" or "-00001-of-00002.gguf". */
size_t gguf_stem_length(const char *path);

/* The first tensor whose name starts with prefix, or NULL; then the next such. */
struct tensor *catalog_first(const struct catalog *c, const char *prefix);
struct tensor *catalog_next(const struct catalog *c, const char *prefix, struct tensor *tensor);

bool catalog_has(const struct catalog *c, const char *name);

/* Marks a tensor as used, and makes sure that its file is open and its fields are filled. */
MUST_CHECK enum status catalog_use(struct catalog *c, const char *name,
                                   const struct tensor **tensor, struct error *err);

/* The error for a tensor that should be there. */
MUST_CHECK enum status catalog_lacks(const struct catalog *c, const char *name, struct error *err);
