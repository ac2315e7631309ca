/* `moed inspect --nodes`: how layers are shared out, and which files each node needs. */
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "experts/checkpoint/checkpoint.h"
#include "tests/support/daemon.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

#define INSPECT(...) LIST("inspect", __VA_ARGS__)

static json_t *plan(const char *const *arguments)
{
    struct daemon *moed = daemon_spawn(arguments);

    assert_int_equal(daemon_wait(moed), 0);
    json_auto_t *report = json_loads(daemon_log(moed), 0, NULL);
    daemon_stop(moed);
    return json_incref(json_object_get(report, "nodes"));
}

static const char *layers_of(json_t *node)
{
    return json_string_value(json_object_get(node, "layers"));
}

/* expected is each node's --layers, followed by a space. */
static void expect_plan(const char *const *arguments, const char *expected)
{
    json_auto_t *nodes = plan(arguments);
    char text[256] = "", *end = text;

    for (size_t i = 0; i < json_array_size(nodes); i++)
        end += sprintf(end, "%s ", layers_of(json_array_get(nodes, i)));
    assert_string_equal(text, expected);
}

static void every_node_gets_layers_and_none_more_than_it_must(void **state)
{
    (void)state;
    expect_plan(INSPECT("preset:mixtral-8x7b", "--nodes=1", "--json"), "0-31 ");
    expect_plan(INSPECT("preset:deepseek-v3", "--nodes=2", "--json"), "3-31 32-60 ");
    expect_plan(INSPECT("preset:mixtral-8x7b", "--layers=0-5", "--nodes=5", "--json"),
                "0-1 2 3 4 5 ");
    expect_plan(INSPECT("preset:mixtral-8x7b", "--layers=1,3,8-9", "--hosts=a+b, c", "--json"),
                "1,3 8-9 ");
}

/* A layer of Mixtral is 5.25 GiB in f32, so eight are 42 GiB before any scratch memory. */
static void memory_decides_the_number_of_nodes(void **state)
{
    const char *model = "preset:mixtral-8x7b";

    (void)state;
    expect_plan(INSPECT(model, "--node-gb=44", "--weights=f32", "--json"), "0-7 8-15 16-23 24-31 ");
    expect_plan(INSPECT(model, "--node-gb=42.1", "--weights=f32", "--json"),
                "0-6 7-13 14-20 21-27 28-31 ");
    expect_plan(INSPECT(model, "--node-gb=32", "--weights=q4", "--json"), "0-31 ");
}

static void impossible_plans_are_refused_with_the_cause(void **state)
{
    const char *model = "preset:mixtral-8x7b";

    (void)state;
    assert_exits(INSPECT(model, "--nodes=33"), 2, "33 nodes cannot share 32 layers");
    assert_exits(INSPECT(model, "--node-gb=1"), 1, "choose smaller --weights");
    assert_exits(INSPECT(model, "--nodes=2", "--node-gb=16"), 1, "add nodes");
    assert_exits(INSPECT(model, "--nodes=3", "--hosts=a,b"), 2, "--hosts names 2 shards");
    assert_exits(INSPECT(model, "--haproxy", "--hosts=a,,b"), 2, "--hosts takes");
    assert_exits(INSPECT(model, "--haproxy", "--hosts=a\nbackend b"), 2, "--hosts takes");
}

static bool opens(const char *file, const char *layers)
{
    struct checkpoint_options options = {scratch_path(file), layers, false};
    struct checkpoint *checkpoint;
    struct error err;

    if (checkpoint_open(&options, &checkpoint, &err) != OK)
        return false;
    checkpoint_close(checkpoint);
    return true;
}

static void link_files(const char *folder, json_t *files, size_t left_out)
{
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *name = json_string_value(json_array_get(files, i));
        char path[PATH_MAX], target[PATH_MAX];

        snprintf(path, sizeof path, "%s/%s", folder, name);
        assert_non_null(realpath(path, target));
        assert_true(i == left_out || symlink(target, scratch_path(name)) == 0);
    }
}

/* A node's files are enough, and it cannot do without the last of them. */
static void check_files(const char *folder, const char *file)
{
    char model[256];

    snprintf(model, sizeof model, "%s/%s", folder, file);
    json_auto_t *nodes = plan(INSPECT(model, "--nodes=2", "--json"));
    assert_int_equal(json_array_size(nodes), 2);
    for (size_t i = 0; i < 2; i++) {
        json_t *node = json_array_get(nodes, i), *files = json_object_get(node, "files");

        for (size_t missing = 0; missing <= 1; missing++) {
            assert_int_equal(scratch_create(NULL), 0);
            link_files(folder, files, json_array_size(files) - missing);
            assert_int_equal(opens(file, layers_of(node)), !missing);
            assert_int_equal(scratch_remove(NULL), 0);
        }
    }
}

static void a_node_needs_only_the_files_named_for_it(void **state)
{
    (void)state;
    check_files("tests/fixtures/mixtral-sharded", "");
    check_files("tests/fixtures/gguf-split", "model-00001-of-00003.gguf");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_node_gets_layers_and_none_more_than_it_must),
        cmocka_unit_test(memory_decides_the_number_of_nodes),
        cmocka_unit_test(impossible_plans_are_refused_with_the_cause),
        cmocka_unit_test(a_node_needs_only_the_files_named_for_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
