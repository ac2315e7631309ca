#include "base/arena.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_CELLS = 2048 };

struct arena_block {
    struct arena_block *older;
    size_t used, capacity;
    max_align_t cells[];
};

void *arena_alloc(struct arena *arena, size_t count, size_t size)
{
    struct arena_block *block = arena->newest;

    if (size && count > SIZE_MAX / 2 / size)
        return NULL;
    size_t cells = divide_up(count * size, sizeof(max_align_t));
    if (!block || cells > block->capacity - block->used) {
        size_t capacity = max_size(cells, BLOCK_CELLS);
        block = calloc(1, sizeof *block + capacity * sizeof(max_align_t));
        if (!block)
            return NULL;
        block->older = arena->newest;
        block->capacity = capacity;
        arena->newest = block;
    }
    block->used += cells;
    return block->cells + (block->used - cells);
}

char *arena_printf(struct arena *arena, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);

    char *text = arena_alloc(arena, size, 1);
    if (text) {
        va_start(arguments, format);
        vsnprintf(text, size, format, arguments);
        va_end(arguments);
    }
    return text;
}

char *arena_copy(struct arena *arena, const char *text)
{
    size_t size = strlen(text) + 1;
    char *copy = arena_alloc(arena, size, 1);

    return copy ? memcpy(copy, text, size) : NULL;
}

void arena_release(struct arena *arena)
{
    while (arena->newest) {
        struct arena_block *block = arena->newest;
        arena->newest = block->older;
        free(block);
    }
}
