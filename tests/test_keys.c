/* A key file that holds several keys, and that changes under a running daemon. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/api_key.h"
#include "server/http/keyring.h"
#include "tests/support/daemon.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

#define FILE_NAME "keys"

static void write_keys(const char *text)
{
    scratch_write(FILE_NAME, text, strlen(text));
}

static struct daemon *start_with(const char *keys)
{
    remove(scratch_path(FILE_NAME));
    write_keys(keys);
    return daemon_start(LIST("--api-key-file", scratch_path(FILE_NAME)));
}

/* The status of a call to a layer with this key. */
static long status_with(struct daemon *moed, const char *key)
{
    static const char body[] = "{\"tokens\": [1, 2, 3, 4, 5, 6, 7, 8]}";
    char header[128];

    snprintf(header, sizeof header, "Authorization: Bearer %s", key);
    struct answer answer =
        daemon_call(moed, "POST", "/v1/layers/0/forward", LIST(header), body, strlen(body));
    answer_free(answer);
    return answer.code;
}

static void await_refusal(struct daemon *moed, const char *key)
{
    for (int tries = 0; status_with(moed, key) != 401; tries++) {
        assert_true(tries < 3000);
        usleep(20000);
    }
}

static void any_line_is_a_key_but_comments(UNUSED void **state)
{
    static const char *const wrong[] = {"# ann", "ann", "", "one\ttwo", "on", "onetwo"};
    struct daemon *moed = start_with("\xef\xbb\xbf# ann\r\n one \r\n\r\n\ttwo\rthree 3");
    struct api_key first;
    struct error err;

    assert_int_equal(status_with(moed, "one"), 200);
    assert_int_equal(status_with(moed, "two"), 200);
    assert_int_equal(status_with(moed, "three 3"), 200);
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_int_equal(status_with(moed, wrong[i]), 401);
    daemon_stop(moed);

    assert_ok(api_key_read(&first, NULL, scratch_path(FILE_NAME), &err));
    assert_string_equal(first.text, "one");
}

static void too_many_keys_are_refused(UNUSED void **state)
{
    char text[2 * (MAX_KEYS + 1)];

    for (size_t i = 0; i < sizeof text; i++)
        text[i] = i % 2 ? '\n' : 'k';
    scratch_write(FILE_NAME, text, sizeof text);
    assert_exits(LIST("serve", "--api-key-file", scratch_path(FILE_NAME)), 2, "up to 256");
}

static void a_new_key_works_at_once_and_an_old_one_soon_ends(UNUSED void **state)
{
    struct daemon *moed = start_with("old-key\n");

    assert_int_equal(status_with(moed, "new-key"), 401);
    write_keys("new-key\n");
    assert_int_equal(status_with(moed, "new-key"), 200);
    await_refusal(moed, "old-key");
    assert_int_equal(status_with(moed, "new-key"), 200);
    assert_holds(daemon_log(moed), "now holds 1 key");
    assert_null(strstr(daemon_log(moed), "-key"));
    daemon_stop(moed);
}

/* A wrong key makes the daemon read its file, so the warning is logged before that call's reply. */
static void assert_keeps_its_key(struct daemon *moed, const char *warning)
{
    assert_int_equal(status_with(moed, "wrong"), 401);
    assert_int_equal(status_with(moed, ""), 401);
    assert_int_equal(status_with(moed, "kept"), 200);
    assert_error(daemon_get(moed, "/v1/model"), 401, "API key");
    daemon_await_log(moed, warning);
}

static void a_broken_file_keeps_the_old_keys(UNUSED void **state)
{
    struct daemon *moed = start_with("kept\n");

    write_keys("");
    assert_keeps_its_key(moed, "but has 0; keeping the old keys");
    scratch_write(FILE_NAME, "wrong\nw\0r\0", 10);
    assert_keeps_its_key(moed, "UTF-8; keeping the old keys");
    assert_int_equal(remove(scratch_path(FILE_NAME)), 0);
    assert_keeps_its_key(moed, "No such file or directory; keeping the old keys");
    assert_int_equal(mkfifo(scratch_path(FILE_NAME), 0600), 0);
    assert_keeps_its_key(moed, "no longer a regular file; keeping the old keys");
    assert_null(strstr(strstr(daemon_log(moed), "No such file") + 1, "No such file"));

    assert_int_equal(remove(scratch_path(FILE_NAME)), 0);
    write_keys("mended\n");
    assert_int_equal(status_with(moed, "mended"), 200);
    daemon_stop(moed);
}

static void a_pipe_is_read_once(UNUSED void **state)
{
    struct keyring *keys;
    struct error err;
    char path[32];
    int ends[2];

    assert_int_equal(pipe(ends), 0);
    assert_int_equal(write(ends[1], "piped\n", 6), 6);
    close(ends[1]);
    snprintf(path, sizeof path, "/dev/fd/%d", ends[0]);
    assert_ok(keyring_create(NULL, path, &keys, &err));
    assert_false(keyring_accepts(keys, "wrong", 5));
    assert_true(keyring_accepts(keys, "piped", 5));
    keyring_destroy(keys);
    close(ends[0]);
}

static void half_a_file_loses_no_key(UNUSED void **state)
{
    struct keyring *keys;
    struct error err;

    write_keys("a\nb\nc\n");
    assert_ok(keyring_create(NULL, scratch_path(FILE_NAME), &keys, &err));
    write_keys("d\n");
    assert_true(keyring_accepts(keys, "d", 1) && keyring_accepts(keys, "c", 1));
    write_keys("d\ne\n");
    assert_true(keyring_accepts(keys, "e", 1) && keyring_accepts(keys, "c", 1));
    keyring_destroy(keys);
}

/* moed-load keeps to the key that it started with. That key stays while those around it change. */
static void rotating_under_load_loses_no_request(UNUSED void **state)
{
    struct daemon *moed = start_with("steady\nkey-0\n");
    struct daemon *load =
        load_spawn(LIST("MOED_API_KEY=steady", moed->url, "--duration", "1.5", "--json"));
    char old[32], new[32], text[128];

    for (int round = 0; round < 50; round++) {
        snprintf(old, sizeof old, "key-%d", round);
        snprintf(new, sizeof new, "key-%d", round + 1);
        snprintf(text, sizeof text, "%s\n%s\nsteady\n", new, old);
        write_keys(text);
        assert_int_equal(status_with(moed, old), 200);
        assert_int_equal(status_with(moed, new), 200);
        usleep(30000);
    }
    assert_int_equal(daemon_wait(load), 0);
    assert_null(strstr(daemon_log(moed), "status=401"));
    await_refusal(moed, "key-1");
    daemon_stop(load);
    daemon_stop(moed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_line_is_a_key_but_comments),
        cmocka_unit_test(too_many_keys_are_refused),
        cmocka_unit_test(a_new_key_works_at_once_and_an_old_one_soon_ends),
        cmocka_unit_test(a_broken_file_keeps_the_old_keys),
        cmocka_unit_test(a_pipe_is_read_once),
        cmocka_unit_test(half_a_file_loses_no_key),
        cmocka_unit_test(rotating_under_load_loses_no_request),
    };

    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
