#include "base/pages.h"

#include <sys/mman.h>

void *pages_alloc(size_t bytes)
{
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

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

void pages_free(void *pages, size_t bytes)
{
    if (pages)
        munmap(pages, bytes);
}
