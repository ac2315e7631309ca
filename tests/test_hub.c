/* Models that are named as on the Hugging Face Hub, and found in a cache that the test lays out. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "experts/moed.h"
#include "tests/support/daemon.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

#define HUB        ".cache/huggingface/hub"
#define REPOSITORY HUB "/models--acme--tiny-moe"
#define COMMIT     "0123456789abcdef0123456789abcdef01234567"
#define SNAPSHOT   REPOSITORY "/snapshots/" COMMIT
#define NAME       "acme/tiny-moe"

static char error[MOED_ERROR_BYTES];

/* Makes a folder within the scratch folder, and all the folders above it. */
static void make_folders(const char *path)
{
    char folder[PATH_MAX];

    for (size_t length = 1; length <= strlen(path); length++) {
        snprintf(folder, sizeof folder, "%.*s", (int)length, path);
        if (path[length] == '/' || !path[length])
            mkdir(scratch_path(folder), 0700);
    }
}

/* Makes the scratch folder the home folder, with an empty snapshot of NAME in its cache. */
static int create_cache(void **state)
{
    assert_int_equal(scratch_create(state), 0);
    make_folders(SNAPSHOT);
    make_folders(REPOSITORY "/refs");
    scratch_write(REPOSITORY "/refs/main", COMMIT, strlen(COMMIT));
    unsetenv("HF_HUB_CACHE");
    unsetenv("HUGGINGFACE_HUB_CACHE");
    unsetenv("HF_HOME");
    unsetenv("XDG_CACHE_HOME");
    return setenv("HOME", scratch_path(""), 1);
}

static void add_mixtral(void)
{
    scratch_copy_file("mixtral/config.json", SNAPSHOT "/config.json");
    scratch_copy_file("mixtral/model.safetensors", SNAPSHOT "/model.safetensors");
}

/* Expects name to open, to be the model's name, and to lead to a model of this type. */
static void expect_model(const char *name, const char *model_type)
{
    struct moed_model *model;

    if (moed_open(&(struct moed_options){.model = name}, &model, error) != MOED_OK)
        fail_msg("%s", error);
    assert_string_equal(moed_describe(model)->name, name);
    assert_string_equal(moed_describe(model)->model_type, model_type);
    moed_close(model);
}

static void expect_refusal(const char *name, const char *text)
{
    struct moed_model *model;

    assert_int_not_equal(moed_open(&(struct moed_options){.model = name}, &model, error), MOED_OK);
    assert_holds(error, text);
}

static void each_variable_overrides_the_one_before(UNUSED void **state)
{
    static const char *const places[][2] = {{"XDG_CACHE_HOME", ".cache"},
                                            {"HF_HOME", ".cache/huggingface"},
                                            {"HUGGINGFACE_HUB_CACHE", HUB},
                                            {"HF_HUB_CACHE", HUB}};

    add_mixtral();
    expect_model(NAME, "mixtral");
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        setenv(places[i][0], scratch_path(places[i][1]), 1);
        expect_model(NAME, "mixtral");
        setenv(places[i][0], scratch_path("elsewhere"), 1);
        expect_refusal(NAME, scratch_path("elsewhere"));
    }
    setenv("HF_HUB_CACHE", "~/" HUB, 1);
    expect_model(NAME, "mixtral");
}

static void the_commands_take_a_hub_name(UNUSED void **state)
{
    add_mixtral();
    struct daemon *moed = daemon_start(LIST(NAME));
    assert_answer(daemon_get(moed, "/v1/model"), 200, "\"name\":\"" NAME "\"");
    daemon_stop(moed);

    const char *const *others[] = {LIST("inspect", NAME),
                                   LIST("bench", NAME, "--tokens", "1", "--seconds", "0")};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        moed = daemon_spawn(others[i]);
        assert_int_equal(daemon_wait(moed), 0);
        assert_holds(daemon_log(moed), NAME);
        daemon_stop(moed);
    }
    assert_exits(LIST("serve", "acme/other"), 1, "run: hf download acme/other\n");
}

static void a_name_may_replace_the_models_own(UNUSED void **state)
{
    add_mixtral();
    struct daemon *moed = daemon_start(LIST(NAME, "--name", "caf\xc3\xa9 \"1\""));
    assert_answer(daemon_get(moed, "/v1/model"), 200, "\"name\":\"caf\xc3\xa9 \\\"1\\\"\"");
    assert_answer(daemon_get(moed, "/metrics"), 200, "{model=\"caf\xc3\xa9 \\\"1\\\"\"");
    assert_null(strstr(daemon_log(moed), NAME));
    daemon_stop(moed);
    assert_exits(LIST("serve", "--name", "two\nlines"), 2, "--name takes one line of UTF-8");
    assert_exits(LIST("MOED_NAME=caf\xe9", "serve"), 2, "--name takes one line of UTF-8");
}

static void a_tag_chooses_among_ggufs(UNUSED void **state)
{
    scratch_copy_file("gguf-llama/model.gguf", SNAPSHOT "/tiny-BF16.gguf");
    expect_model(NAME, "llama");

    make_folders(SNAPSHOT "/Q4_K_M");
    scratch_copy_file("gguf-qwen2moe/model.gguf", SNAPSHOT "/tiny.q8_0.gguf");
    scratch_copy_file("gguf-gpt-oss/model.gguf", SNAPSHOT "/Q4_K_M/tiny.gguf");
    expect_refusal(NAME, "tiny-BF16.gguf, tiny.q8_0.gguf");
    expect_model(NAME ":BF16", "llama");
    expect_model(NAME ":Q8_0", "qwen2moe");
    expect_model(NAME ":q4_k_m", "gpt-oss");
    expect_refusal(NAME ":tiny", "3 GGUF models");
    expect_refusal(NAME ":F16", "run: hf download " NAME " --include '*F16*' --include '*f16*'");
    expect_refusal(NAME ":Q4_K", "no GGUF file has Q4_K in its name");
}

static void an_unfinished_download_says_how_to_finish(UNUSED void **state)
{
    expect_refusal(NAME, "run: hf download " NAME);
    scratch_copy_file("mixtral-sharded/config.json", SNAPSHOT "/config.json");
    expect_refusal(NAME, "run: hf download " NAME);
    scratch_copy_file("mixtral-sharded/model.safetensors.index.json",
                      SNAPSHOT "/model.safetensors.index.json");
    expect_refusal(NAME, "run: hf download " NAME);
    scratch_write(REPOSITORY "/refs/main", "../..", strlen("../.."));
    expect_refusal(NAME, "does not hold a commit's hash; to get it, run: hf download " NAME);
}

static void what_cannot_be_a_repository_is_a_missing_path(UNUSED void **state)
{
    static const char *const paths[] = {"./acme", "acme/tiny/moe", "acme/tiny.gguf",  "acme/a;b",
                                        "acme/",  "acme/tiny:",    "acme/tiny:Q4'K'", "acme/..x"};

    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        expect_refusal(paths[i], "No such file");
        assert_null(strstr(error, "hf download"));
    }
}

static void an_existing_path_wins(UNUSED void **state)
{
    char *start = get_current_dir_name();

    add_mixtral();
    make_folders(NAME);
    assert_int_equal(chdir(scratch_path("")), 0);
    expect_refusal(NAME, "there is no config.json");
    assert_int_equal(chdir(start), 0);
    free(start);
}

#define in_new_cache(test) cmocka_unit_test_setup_teardown(test, create_cache, scratch_remove)

int main(void)
{
    const struct CMUnitTest tests[] = {
        in_new_cache(each_variable_overrides_the_one_before),
        in_new_cache(the_commands_take_a_hub_name),
        in_new_cache(a_name_may_replace_the_models_own),
        in_new_cache(a_tag_chooses_among_ggufs),
        in_new_cache(an_unfinished_download_says_how_to_finish),
        in_new_cache(what_cannot_be_a_repository_is_a_missing_path),
        in_new_cache(an_existing_path_wins),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
