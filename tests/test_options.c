/* Flags, variables and files; the cgroup's limits; and what is refused before the port opens. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "server/work/limits.h"
#include "tests/support/daemon.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

#define NONE LIST(NULL)
#define MIB  ((size_t)1 << 20)

static struct options parse(const char *const *arguments, const char *const *environment)
{
    struct options options;
    struct error err;

    assert_ok(options_parse(COMMAND_SERVE, (char *const *)arguments, (char *const *)environment,
                            &options, &err));
    return options;
}

/* Makes the folders on the way, and returns the file's path. */
static const char *write_text(const char *file, const char *text)
{
    char folder[256];

    for (const char *slash = file; (slash = strchr(slash, '/')); slash++) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - file), file);
        mkdir(scratch_path(folder), 0700);
    }
    scratch_write(file, text, strlen(text));
    return scratch_path(file);
}

static void the_defaults_are_safe(void **state)
{
    struct options options = parse(NONE, LIST("MOED_PORT=tcp://10.0.0.1:80", "MOED_SERVICE_HOST=x",
                                              "MOED_HOST=", "MOED_TOKENS=for bench"));

    (void)state;
    assert_string_equal(options.host, "127.0.0.1");
    assert_true(options.port == 8080 && options.drain_seconds == 8 && options.threads >= 1);
    assert_true(options.engine.weights == MOED_WEIGHTS_STORED && !options.no_auth &&
                !options.engine.model);
}

static void flag_beats_environment_beats_file(void **state)
{
    const char *file =
        write_text("a.json", "{\"port\": 1, \"threads\": 1, \"drain-seconds\": 1, "
                             "\"no_auth\": true, \"unix\": \"s\", \"model\": \"m\"}");
    struct options options = parse(LIST("--config", file, "--port=3", "--no-auth=false"),
                                   LIST("MOED_PORT=bad", "MOED_THREADS=2"));

    (void)state;
    assert_true(options.port == 3 && options.threads == 2 && options.drain_seconds == 1);
    assert_true(!options.no_auth && !options.unix_path);
    assert_string_equal(options.engine.model, "m");
    options_release(&options);
}

static void a_file_may_be_saved_in_any_way(void **state)
{
    static const char *const texts[] = {
        "{\"port\":9000,\"layers\":\"3\",\"weights\":\"q8\",\"log-requests\":true}",
        ("\xef\xbb\xbf{\r\n\t\"log_requests\": \"yes\",\r\n\t\"weights\": \"Q8\",\r\n"
         "\t\"layers\": 3,\r\n\t\"host\": null,\r\n\t\"port\": 9e3\r\n}\r\n"),
        "{\"port\": \"9000.0\", \"layers\": 3.0, \"weights\": \"q8\", \"log-requests\": 1}",
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        struct options options = parse(LIST("--config", write_text("a.json", texts[i])), NONE);
        assert_true(options.port == 9000 && options.engine.weights == MOED_WEIGHTS_Q8 &&
                    options.log_requests);
        assert_string_equal(options.engine.layers, "3");
        assert_string_equal(options.host, "127.0.0.1");
        options_release(&options);
    }
}

static void usage_errors_exit_2_with_one_line(void **state)
{
    static const char *const files[][2] = {
        {"{\"prot\": 1}", "unknown option \"prot\""},
        {"{\"port\": 1.5}", "\"port\" takes a whole number"},
        {"{\"layers\": [1]}", "must be a string, a number or a boolean"},
        {"{\"port\": 1,\n}", "a.json:2:1"},
        {"[]", "must hold an object"},
    };

    (void)state;
    assert_exits(NONE, 2, "no command");
    assert_exits(LIST("sreve"), 2, "unknown command sreve");
    assert_exits(LIST("serve", "--por\n", "1"), 2, "unknown option --por?");
    assert_exits(LIST("serve", "--api-key=secret"), 2, "unknown option --api-key;");
    assert_exits(LIST("serve", "--tokens", "1"), 2, "unknown option --tokens");
    assert_exits(LIST("serve", "--port"), 2, "--port needs a value");
    assert_exits(LIST("serve", "--port", "65536"), 2, "from 0 to 65535, not \"65536\"");
    assert_exits(LIST("MOED_THREADS=0", "serve"), 2, "MOED_THREADS takes");
    assert_exits(LIST("serve", "--weights", "q3"), 2, "one of stored, f32, bf16, q8, q4");
    assert_exits(LIST("serve", "--isa", "mmx"), 2, "portable");
    assert_exits(LIST("serve", "a", "b"), 2, "both a and b");
    assert_exits(LIST("serve", "--max-body-mb", "8", "--max-buffer-mb", "16"), 2,
                 "at least 4 times");
    assert_exits(LIST("serve", "--config", "absent.json"), 2, "absent.json");
    for (size_t i = 0; i < COUNT_OF(files); i++)
        assert_exits(LIST("serve", "--config", write_text("a.json", files[i][0])), 2, files[i][1]);
}

static void help_and_version(void **state)
{
    struct daemon *help = daemon_spawn(LIST("serve", "--help"));

    (void)state;
    assert_int_equal(daemon_wait(help), 0);
    assert_holds(daemon_log(help), "--drain-seconds");
    assert_null(strstr(help->log, "--tokens"));
    daemon_stop(help);
    assert_exits(LIST("--version"), 0, "moed 0.1.0");
}

static void limits_follow_cgroup_v2(void **state)
{
    (void)state;
    write_text("v2/proc/self/cgroup", "0::/pod/box\n");
    write_text("v2/sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
    write_text("v2/sys/fs/cgroup/pod/box/memory.max", "max\n");
    assert_int_equal(cpu_quota(scratch_path("v2")), UINT_MAX);
    assert_string_equal(usable_memory(scratch_path("v2")).owner, "the machine");

    write_text("v2/sys/fs/cgroup/pod/cpu.max", "190000 100000\n");
    write_text("v2/sys/fs/cgroup/pod/memory.max", "300000000\n");
    write_text("v2/sys/fs/cgroup/memory.max", "400000000\n");
    assert_int_equal(cpu_quota(scratch_path("v2")), 1);
    assert_int_equal(usable_memory(scratch_path("v2")).bytes, 300000000);
}

/* As in a container, which is told its path on the host but sees itself at the mount point. */
static void limits_follow_cgroup_v1(void **state)
{
    (void)state;
    write_text("v1/proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n");
    write_text("v1/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    write_text("v1/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    write_text("v1/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    assert_int_equal(cpu_quota(scratch_path("v1")), UINT_MAX);
    assert_string_equal(usable_memory(scratch_path("v1")).owner, "the machine");

    write_text("v1/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "25000\n");
    write_text("v1/sys/fs/cgroup/memory/memory.limit_in_bytes", "268435456\n");
    assert_int_equal(cpu_quota(scratch_path("v1")), 1);
    assert_int_equal(usable_memory(scratch_path("v1")).bytes, 256 * MIB);
}

/* *weight_bytes is of four layers of Mixtral in that format. */
static enum status fit(const char *weights, size_t memory, struct limits *limits,
                       size_t *weight_bytes, struct error *problem)
{
    struct options options = parse(
        LIST("preset:mixtral-8x7b", "--layers", "0-3", "--weights", weights, "--threads", "2"),
        NONE);
    struct moed_model *model;
    struct error err;

    options.engine.isa = "portable";
    assert_ok(moed_open(&options.engine, &model, err.message));
    *weight_bytes = moed_describe(model)->weight_bytes;
    enum status status = limits_choose(&options, model, (struct memory_limit){memory, "the cgroup"},
                                       limits, problem);
    moed_close(model);
    return status;
}

static void limits_shrink_to_fit_or_the_model_is_refused(void **state)
{
    struct limits limits = {0};
    struct error err;
    size_t weights;

    (void)state;
    assert_int_equal(fit("f32", 6800 * MIB, &limits, &weights, &err), ERR_MEMORY);
    assert_holds(err.message, "(21.0 GiB of it for weights), but the cgroup has 6.6 GiB");
    assert_holds(err.message, "it would fit with --weights q8 (5.");
    assert_holds(err.message, "or --weights q4 (3.");
    assert_holds(err.message, "or --layers naming 1 of these 4");

    assert_ok(fit("q8", 6800 * MIB, &limits, &weights, &err));
    assert_in_range(weights + limits.buffer_bytes + limits.connections * CONNECTION_BYTES,
                    6000 * MIB, 6700 * MIB);
    assert_ok(fit("q8", 64000 * MIB, &limits, &weights, &err));
    assert_true(limits.body_bytes == 512 * MIB && limits.connections == 8192);
    assert_in_range(limits.request_tokens, 8192, 32768);

    assert_exits(LIST("serve", "--max-buffer-mb", "1048576", "preset:kimi-k2", "--layers", "1-60",
                      "--weights", "f32"),
                 1, "TiB of memory");
}

static void a_batch_is_longer_where_experts_are_many(void **state)
{
    static const char *const cases[][3] = {
        {"{\"d_model\": 8, \"d_hidden\": 8, \"experts\": 64, \"top_k\": 8}", NULL, ":512,"},
        {"{\"d_model\": 8, \"d_hidden\": 8, \"experts\": 128, \"top_k\": 8}", NULL, ":1024,"},
        {"{\"d_model\": 8, \"d_hidden\": 8, \"experts\": 512, \"top_k\": 1}", NULL, ":2048,"},
        {"{\"d_model\": 8, \"d_hidden\": 8, \"experts\": 512, \"top_k\": 1}",
         "--max-batch-tokens=7", ":7,"},
    };
    char expected[64];

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_text("block.json", cases[i][0]);
        struct daemon *moed =
            daemon_start(LIST(scratch_path("block.json"), "--random-weights", cases[i][1]));
        snprintf(expected, sizeof expected, "\"max_batch_tokens\"%s", cases[i][2]);
        assert_answer(daemon_get(moed, "/v1/model"), 200, expected);
        daemon_stop(moed);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_defaults_are_safe),
        cmocka_unit_test(flag_beats_environment_beats_file),
        cmocka_unit_test(a_file_may_be_saved_in_any_way),
        cmocka_unit_test(usage_errors_exit_2_with_one_line),
        cmocka_unit_test(help_and_version),
        cmocka_unit_test(limits_follow_cgroup_v2),
        cmocka_unit_test(limits_follow_cgroup_v1),
        cmocka_unit_test(limits_shrink_to_fit_or_the_model_is_refused),
        cmocka_unit_test(a_batch_is_longer_where_experts_are_many),
    };

    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
