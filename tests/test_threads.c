/* Tests the daemon's threads and `moed bench`, on this machine and on some that hwloc makes up. */
#include <glob.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "base/resources.h"
#include "tests/support/daemon.h"
#include "tests/support/test.h"

/* No real machine has nodes with these numbers. */
#define TWO_NODES "HWLOC_SYNTHETIC=pack:2 [numa(memory=1GiB indexes=900,901)] l3:1(size=8MiB) pu:1"
#define QUICKLY   "bench", "tests/models/shares.json", "--random-weights", "--seconds", "0"

/* How many of the daemon's threads may run on only one CPU. */
static size_t count_pinned(const struct daemon *moed)
{
    size_t pinned = 0;
    char pattern[64];
    cpu_set_t cpus;
    glob_t tasks;

    snprintf(pattern, sizeof pattern, "/proc/%d/task/*", moed->pid);
    assert_int_equal(glob(pattern, 0, NULL, &tasks), 0);
    for (size_t i = 0; i < tasks.gl_pathc; i++) {
        pid_t task = (pid_t)strtol(strrchr(tasks.gl_pathv[i], '/') + 1, NULL, 10);
        assert_int_equal(sched_getaffinity(task, sizeof cpus, &cpus), 0);
        pinned += CPU_COUNT(&cpus) == 1;
    }
    globfree(&tasks);
    return pinned;
}

static void only_a_large_team_is_pinned(UNUSED void **state)
{
    const size_t cpus = (size_t)omp_get_num_procs();
    const struct {
        const char *setting;
        size_t threads, pinned;
    } cases[] = {
        {"OMP_DYNAMIC=false", cpus, cpus}, {"OMP_PLACES=threads", cpus, cpus},
        {"OMP_PLACES=threads", 1, 1},      {"OMP_PROC_BIND=false", cpus, 0},
        {"OMP_DYNAMIC=false", 1, 0},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char threads[24];

        snprintf(threads, sizeof threads, "%zu", cases[i].threads);
        struct daemon *moed = daemon_start(LIST(cases[i].setting, "--threads", threads));
        assert_int_equal(count_pinned(moed),
                         cpus > 1 ? cases[i].pinned : daemon_status(moed, "Threads"));
        daemon_stop(moed);
    }
}

static void a_large_machine_keeps_cores_for_http(UNUSED void **state)
{
    struct daemon *moed = daemon_start(LIST("HWLOC_SYNTHETIC=core:16 pu:2"));
    json_auto_t *model = answer_json(daemon_get(moed, "/v1/model"));

    assert_int_equal(json_integer_value(json_object_get(model, "threads")),
                     min_size(15, cpu_quota("")));
    daemon_stop(moed);
}

static void the_log_says_where_the_weights_lie(UNUSED void **state)
{
    struct daemon *shared = daemon_start(LIST(TWO_NODES, "--threads", "2"));
    struct daemon *off = daemon_start(LIST(TWO_NODES, "--threads", "2", "--no-numa"));

    assert_holds(daemon_log(shared), "each matrix is shared among 2 NUMA nodes");
    assert_null(strstr(daemon_log(off), "NUMA"));
    daemon_stop(shared);
    daemon_stop(off);
}

/* hwloc is told that the made-up nodes are real, with two of this process's CPUs, so it asks the
 * kernel for them. A process with one CPU has only one node, and nothing to refuse. */
static void a_refusal_by_the_kernel_is_one_warning(UNUSED void **state)
{
    char machine[sizeof TWO_NODES + 32];
    int cpus[2] = {0, CPU_SETSIZE}, found = 0;
    cpu_set_t allowed;

    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    for (int cpu = 0; cpu < CPU_SETSIZE && found < 2; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            cpus[found++] = cpu;
    snprintf(machine, sizeof machine, TWO_NODES "(indexes=%d,%d)", cpus[0], cpus[1]);

    struct daemon *moed = daemon_start(LIST(machine, "HWLOC_THISSYSTEM=1", "--threads", "2"));
    const char *warning = strstr(daemon_log(moed), "cannot place the weights on 2 NUMA nodes");
    assert_int_equal(warning != NULL, found == 2);
    assert_true(!warning || !strstr(warning + 1, "cannot"));
    assert_answer(daemon_get(moed, "/readyz"), 200, "");
    daemon_stop(moed);
}

static void bench_scales_over_counts_of_threads(UNUSED void **state)
{
    struct daemon *moed =
        daemon_spawn(LIST(TWO_NODES, QUICKLY, "--threads", "1,2", "--tokens", "3", "--json"));
    int nodes, weight_nodes, second_node, tokens;
    double bandwidth, first_ms, ms, speed_up;

    assert_int_equal(daemon_wait(moed), 0);
    json_auto_t *report = json_loads(daemon_log(moed), 0, NULL);
    // clang-format off
    assert_int_equal(json_unpack(report,
        "{s{si si} s[{s[{sn}!] s[{sf}]} {s[{} {si sf}!] s[{si sf sf}!]}!]}",
        "topology", "nodes", &nodes, "weight_nodes", &weight_nodes,
        "scaling", "nodes", "node", "results", "ms", &first_ms,
                   "nodes", "node", &second_node, "bytes_per_second", &bandwidth,
                   "results", "tokens", &tokens, "ms", &ms, "speed_up", &speed_up), 0);
    // clang-format on
    assert_true(nodes == 2 && weight_nodes == 2 && second_node == 901 && tokens == 3);
    assert_true(bandwidth > 0);
    assert_float_equal(speed_up * ms / first_ms, 1, 1e-4);
    daemon_stop(moed);
}

static void bench_prints_its_tables(UNUSED void **state)
{
    struct daemon *moed =
        daemon_spawn(LIST(TWO_NODES, QUICKLY, "--threads", "2,1", "--tokens", "1"));

    assert_int_equal(daemon_wait(moed), 0);
    assert_holds(daemon_log(moed), "NUMA nodes: 2; last-level caches: 2, with 16");
    assert_holds(daemon_log(moed), "speed-up\n      2      1 ");
    assert_holds(daemon_log(moed), "\n      2  core        901            1 ");
    assert_holds(daemon_log(moed), "\n      1  nothing     any            1 ");
    daemon_stop(moed);
}

static void only_bench_takes_a_list_of_threads(UNUSED void **state)
{
    static const char *const lists[] = {"0", "1,", "1,,2", "1,4097", "1.5", "2 4", "nan", ""};

    for (size_t i = 0; i < COUNT_OF(lists); i++)
        assert_exits(LIST(QUICKLY, "--threads", lists[i]), 2,
                     "--threads takes up to 32 whole numbers from 1 to 4096");
    assert_exits(LIST("serve", "--threads", "1,2"), 2, "--threads takes a whole number");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_large_team_is_pinned),
        cmocka_unit_test(a_large_machine_keeps_cores_for_http),
        cmocka_unit_test(the_log_says_where_the_weights_lie),
        cmocka_unit_test(a_refusal_by_the_kernel_is_one_warning),
        cmocka_unit_test(bench_scales_over_counts_of_threads),
        cmocka_unit_test(bench_prints_its_tables),
        cmocka_unit_test(only_bench_takes_a_list_of_threads),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
