#include "base/resources.h"

#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/compiler.h"
#include "base/text.h"

/* The limit that one cgroup's folder sets, or infinity. */
typedef double read_limit(const char *folder);

/* Opens folder/name for reading, or returns NULL. */
static FILE *open_in(const char *folder, const char *name)
{
    char path[PATH_MAX];

    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

/* The nth number, from 0, on the first line of a file. "max", -1 and a missing file all give
 * infinity. */
static double read_number(const char *folder, const char *name, int nth)
{
    FILE *file = open_in(folder, name);
    char line[64] = "", *at = line;
    double number = 0;

    if (!file)
        return INFINITY;
    if (fgets(line, sizeof line, file))
        for (int i = 0; i <= nth; i++)
            number = strtod(at, &at);
    fclose(file);
    return number > 0 ? number : INFINITY;
}

/* The CPUs that one cgroup's quota allows, by v1 or v2. Without a quota, a ratio is infinity or
 * NaN, and fmin ignores a NaN. */
static double cpu_limit(const char *folder)
{
    double v1 =
        read_number(folder, "cpu.cfs_quota_us", 0) / read_number(folder, "cpu.cfs_period_us", 0);
    return fmin(v1, read_number(folder, "cpu.max", 0) / read_number(folder, "cpu.max", 1));
}

/* The bytes that one cgroup's memory limit allows, by v1 or v2; infinity if it sets none. */
static double memory_limit(const char *folder)
{
    return fmin(read_number(folder, "memory.limit_in_bytes", 0),
                read_number(folder, "memory.max", 0));
}

/* Whether name is among the comma-separated names, which this overwrites. */
static bool lists(char *names, const char *name)
{
    for (const char *next; (next = strsep(&names, ","));)
        if (strcmp(next, name) == 0)
            return true;
    return false;
}

/* The smallest limit that `read` finds in the process's cgroup and its ancestors, or infinity.
 * Folders that do not exist are skipped: in a container, the mount point is itself the container's
 * cgroup. */
static double tightest(const char *root, const char *controller, read_limit *read)
{
    FILE *file = open_in(root, "proc/self/cgroup");
    char line[PATH_MAX], folder[2 * PATH_MAX];
    double limit = INFINITY;

    while (file && fgets(line, sizeof line, file)) {
        char *rest = line; /* "4:cpu,cpuacct:/a/b" in v1, "0::/a/b" in v2 */
        strsep(&rest, ":");
        char *names = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        bool v1 = path && *names;
        if (!path || (v1 && !lists(names, controller)))
            continue;
        for (char *end = strchr(path, '\0'); end; end = strrchr(path, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, v1 ? controller : "",
                     path);
            limit = fmin(limit, read(folder));
        }
    }
    if (file)
        fclose(file);
    return limit;
}

unsigned cpu_quota(const char *root)
{
    return (unsigned)fmax(1, fmin(UINT_MAX, tightest(root, "cpu", cpu_limit)));
}

struct memory_limit usable_memory(const char *root)
{
    size_t machine = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    double cgroup = tightest(root, "memory", memory_limit);

    if (cgroup < (double)machine)
        return (struct memory_limit){(size_t)cgroup, "the cgroup"};
    return (struct memory_limit){machine, "the machine"};
}

size_t available_memory(const char *root)
{
    static const char label[] = "MemAvailable:";
    const size_t limit = usable_memory(root).bytes;
    size_t bytes = limit - min_size(limit, resident_bytes());
    FILE *file = open_in(root, "proc/meminfo");
    char line[128];

    while (file && fgets(line, sizeof line, file))
        if (starts_with(line, label))
            bytes = min_size(bytes, strtoull(line + strlen(label), NULL, 10) << 10);
    if (file)
        fclose(file);
    return bytes;
}

size_t resident_bytes(void)
{
    double pages = read_number("/proc/self", "statm", 1);

    return isfinite(pages) ? (size_t)pages * (size_t)sysconf(_SC_PAGESIZE) : 0;
}
