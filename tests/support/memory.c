#include "tests/support/memory.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/compiler.h"
#include "base/pages.h"

void *zeroed(size_t count, size_t size)
{
    void *memory = calloc(count, size);

    if (!memory)
        abort();
    return memory;
}

float *guarded_alloc(size_t count)
{
    size_t page = (size_t)getpagesize(), room = round_up(count, page / sizeof(float));
    float *pages = pages_alloc(room * sizeof(float) + page);

    if (!pages || mprotect(pages + room, page, PROT_NONE) != 0)
        abort();
    return pages + room - count;
}

void guarded_free(float *values, size_t count)
{
    size_t page = (size_t)getpagesize(), room = round_up(count, page / sizeof(float));

    pages_free(values + count - room, room * sizeof(float) + page);
}
