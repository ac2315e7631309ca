/* arena.h - many allocations that are freed together. A zeroed struct is an empty arena. */
#pragma once

#include "base/compiler.h"

struct arena {
    struct arena_block *newest;
};

/* A zeroed array, aligned like malloc's, or NULL for want of memory. */
void *arena_alloc(struct arena *arena, size_t count, size_t size);

/* A formatted string, or NULL for want of memory. */
PRINTF(2, 3) char *arena_printf(struct arena *arena, const char *format, ...);

/* A copy of a string, or NULL for want of memory. */
char *arena_copy(struct arena *arena, const char *text);

/* Frees everything that the arena has handed out, and leaves it empty. */
void arena_release(struct arena *arena);
