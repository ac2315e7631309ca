#include "base/pages.h"

#include <sys/mman.h>

/* Maps private, zeroed memory with these extra mmap flags, and asks for huge pages. Returns NULL on
 * failure. */
static void *map(size_t bytes, int flags)
{
    void *pages =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);

    if (pages == MAP_FAILED)
        return NULL;
    madvise(pages, bytes, MADV_HUGEPAGE); /* only advice: small pages work too */
    return pages;
}

void *pages_grow(void *pages, size_t bytes, size_t new_bytes)
{
    void *grown = mremap(pages, bytes, new_bytes, MREMAP_MAYMOVE);

    return grown == MAP_FAILED ? NULL : grown;
}

void *pages_alloc(size_t bytes)
{
    return map(bytes, 0);
}

void *pages_reserve(size_t bytes)
{
    return map(bytes, MAP_NORESERVE);
}

void pages_free(void *pages, size_t bytes)
{
    if (pages)
        munmap(pages, bytes);
}
