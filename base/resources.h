/* resources.h - how much of the machine this process may use, by cgroup v1 and v2.
 *
 * root is where /proc and /sys are found: "", except in tests.
 */
#pragma once

#include <stddef.h>

/* The CPUs that the cgroups' quota pays for, rounded down, and at least 1; UINT_MAX without one. */
unsigned cpu_quota(const char *root);

struct memory_limit {
    size_t bytes;
    const char *owner; /* "the machine" or "the cgroup" */
};

/* The lesser of the machine's memory and the cgroups' limit. */
struct memory_limit usable_memory(const char *root);

/* What this process could still take without swapping or passing the cgroups' limit. The page cache
 * counts as free. */
size_t available_memory(const char *root);

/* The memory that this process holds now; 0 without /proc. */
size_t resident_bytes(void);
