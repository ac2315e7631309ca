/* Keys, origins, TLS, the kinds of socket, and the log, against the real daemon. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/scratch.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

#define FORWARD   "/v1/layers/0/forward"
#define ONE_TOKEN "{\"tokens\": [1, 2, 3, 4, 5, 6, 7, 8]}"
#define KEY       "correct-horse"

static struct answer post_with(struct daemon *moed, const char *const *headers)
{
    return daemon_call(moed, "POST", FORWARD, headers, ONE_TOKEN, strlen(ONE_TOKEN));
}

static void a_key_guards_all_but_health(void **state)
{
    static const char *const wrong[] = {"Authorization: Bearer correct-hors",
                                        "Authorization: Bearer correct-horses",
                                        "Authorization: Bearer Correct-horse",
                                        "Authorization: Bearer", "Authorization: correct-horse"};
    static const char *const guarded[] = {"/v1/model", "/v1/stats", "/metrics",
                                          "/x?key=correct-horse"};
    struct daemon *moed = daemon_start(LIST("MOED_API_KEY=" KEY, "--log-requests"));

    (void)state;
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_error(post_with(moed, LIST(wrong[i])), 401, "API key");
    for (size_t i = 0; i < COUNT_OF(guarded); i++) {
        struct answer answer = daemon_get(moed, guarded[i]);
        assert_holds(answer.head, "WWW-Authenticate: Bearer");
        assert_error(answer, 401, "Authorization: Bearer KEY");
    }
    assert_answer(daemon_get(moed, "/healthz"), 200, "ok");
    assert_answer(daemon_get(moed, "/readyz"), 200, "ok");
    assert_answer(post_with(moed, LIST("Authorization: Bearer " KEY)), 200, "outputs");
    assert_answer(post_with(moed, LIST("authorization: bearer " KEY, "Origin: https://a.example")),
                  200, "outputs");
    assert_null(strstr(daemon_log(moed), "orrect"));
    daemon_stop(moed);
}

static void a_key_may_come_from_a_file(void **state)
{
    static const char saved[] = "\xef\xbb\xbf" KEY "\r\n";

    (void)state;
    scratch_write("key", saved, strlen(saved));
    struct daemon *moed =
        daemon_start(LIST("MOED_API_KEY=beaten", "--api-key-file", scratch_path("key")));
    assert_answer(post_with(moed, LIST("Authorization: Bearer " KEY)), 200, "outputs");
    assert_error(post_with(moed, LIST("Authorization: Bearer beaten")), 401, "wrong");
    daemon_stop(moed);

    scratch_write("key", "\n", 1);
    assert_exits(LIST("serve", "--api-key-file", scratch_path("key")), 2, "must hold a key");
    scratch_write("key", "a\0b\0", 4);
    assert_exits(LIST("serve", "--api-key-file", scratch_path("key")), 2, "on one line");
    assert_exits(LIST("serve", "--api-key-file", scratch_path("absent")), 1, "No such file");
}

/* The model does not exist, so passing the rule shows as another error, and no port opens. */
static void beyond_loopback_takes_a_key_or_no_auth(void **state)
{
    (void)state;
    assert_exits(LIST("serve", "absent", "--host", "0.0.0.0"), 2, "--no-auth");
    assert_exits(LIST("MOED_API_KEY=", "serve", "absent", "--host", "::"), 2, "MOED_API_KEY");
    assert_exits(LIST("serve", "absent", "--host", "0.0.0.0", "--no-auth"), 1, "absent");
    assert_exits(LIST("MOED_API_KEY=k", "serve", "absent", "--host", "::"), 1, "absent");
}

static void without_a_key_only_local_pages_may_call(void **state)
{
    static const char *const local[] = {"Origin: http://localhost:3000",
                                        "Origin: https://LOCALHOST", "Origin: http://127.0.0.2:80",
                                        "Origin: http://[::1]:8080"};
    static const char *const foreign[] = {
        "Origin: https://a.example",           "Origin: null",
        "Origin: http://localhost.example",    "Origin: http://127.0.0.1.example",
        "Origin: http://localhost:@a.example", "Origin: http://[::1].example"};
    struct daemon *moed = daemon_start(NULL);

    (void)state;
    for (size_t i = 0; i < COUNT_OF(local); i++)
        assert_answer(post_with(moed, LIST(local[i])), 200, "outputs");
    for (size_t i = 0; i < COUNT_OF(foreign); i++)
        assert_error(post_with(moed, LIST(foreign[i])), 403, "is not loopback");
    daemon_stop(moed);
}

static struct answer get_as(struct daemon *moed, const char *path, const char *host)
{
    return daemon_call(moed, "GET", path, LIST(host, "Authorization: Bearer " KEY), NULL, 0);
}

static void without_a_key_only_local_names_are_served(void **state)
{
    static const char *const local[] = {"Host: LocalHost:8000", "Host: 10.1.2.3",
                                        "Host: [::1]:80",       "Host: moed-0",
                                        "Host: moed.localhost", "Host: host.docker.internal:8080"};
    static const char *const foreign[] = {"Host: a.example:8080",       "Host: a.example.",
                                          "Host: localhost.example",    "Host: 127.0.0.1.example",
                                          "Host: localhost:@a.example", "Host: [::1].example"};
    struct daemon *moed = daemon_start(NULL);

    (void)state;
    for (size_t i = 0; i < COUNT_OF(local); i++)
        assert_answer(get_as(moed, "/v1/stats", local[i]), 200, "layers");
    for (size_t i = 0; i < COUNT_OF(foreign); i++)
        assert_error(get_as(moed, "/v1/stats", foreign[i]), 403, "is not a local name");
    assert_answer(get_as(moed, "/readyz", foreign[0]), 200, "ok");

    int fd = wire_connect(moed); /* only HTTP/1.0 may send no Host */
    assert_true(wire_send_text(fd, "GET /v1/model HTTP/1.0\r\n\r\n"));
    assert_answer(wire_finish(fd), 200, "layers");
    daemon_stop(moed);

    const char *const *others[] = {LIST("--no-auth"), LIST("MOED_API_KEY=" KEY),
                                   LIST("--unix", scratch_path("any.sock"))};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        moed = daemon_start(others[i]);
        assert_answer(get_as(moed, "/v1/stats", foreign[0]), 200, "layers");
        daemon_stop(moed);
    }
}

static void it_listens_on_ipv6(void **state)
{
    struct daemon *moed = daemon_start(LIST("--host", "[::1]"));
    char port[16];

    (void)state;
    assert_holds(moed->url, "http://[::1]:");
    assert_answer(post_with(moed, NULL), 200, "outputs");
    snprintf(port, sizeof port, "%u", moed->port);
    assert_exits(LIST("serve", "--host", "::1", "--port", port), 1, "Address already in use");
    daemon_stop(moed);
}

static void it_listens_on_a_unix_socket(void **state)
{
    char *path = strdup(scratch_path("moed.sock"));
    struct daemon *killed = daemon_start(LIST("--unix", path));

    (void)state;
    assert_exits(LIST("serve", "--unix", path), 1, "Address already in use");
    kill(killed->pid, SIGKILL);
    waitpid(killed->pid, NULL, 0);
    killed->pid = 0;
    daemon_stop(killed);

    struct daemon *moed = daemon_start(LIST("--unix", path)); /* over the stale file */
    assert_answer(post_with(moed, NULL), 200, "outputs");
    daemon_stop(moed);
    assert_int_equal(access(path, F_OK), -1);

    scratch_write("moed.sock", "precious", 8);
    assert_exits(LIST("serve", "--unix", path), 1, "Address already in use");
    assert_int_equal(access(path, F_OK), 0);
    free(path);
}

/* Runs a program, and returns whether it exits with 0. */
static bool succeeds(const char *const *command)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        execvp(command[0], (char *const *)command);
        _exit(127);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    return status == 0;
}

static void make_certificate(const char *certificate, const char *key)
{
    assert_true(succeeds(LIST("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj",
                              "/CN=moed", "-addext", "subjectAltName=IP:127.0.0.1", "-out",
                              certificate, "-keyout", key)));
}

static void copy_file(const char *from, const char *to)
{
    size_t size;
    char *text = scratch_read(from, &size);

    scratch_write(to, text, size);
    free(text);
}

/* Whether curl, on a new connection, finds the daemon's certificate to be the one in this file. */
static bool presents(const struct daemon *moed, const char *file)
{
    return succeeds(LIST("curl", "--silent", "--output", "/dev/null", "--noproxy", "*", "--cacert",
                         scratch_path(file), moed->url));
}

static void a_renewed_certificate_needs_no_restart(UNUSED void **state)
{
    char *certificate = strdup(scratch_path("live.pem")), *key = strdup(scratch_path("live.key"));

    make_certificate(certificate, key);
    copy_file("live.pem", "new.pem");
    copy_file("live.key", "new.key");
    make_certificate(certificate, key);
    copy_file("live.pem", "old.pem");
    struct daemon *moed = daemon_launch(LIST("--tls-cert", certificate, "--tls-key", key));

    copy_file("new.pem", "live.pem"); /* half a renewal: the key is still the old one */
    for (int tries = 0; !strstr(daemon_log(moed), "keeping the old certificate"); tries++) {
        assert_true(tries < 600 && presents(moed, "old.pem"));
        usleep(100000);
    }
    copy_file("new.key", "live.key");
    for (int tries = 0; !presents(moed, "new.pem"); tries++) {
        assert_true(tries < 600);
        usleep(100000);
    }
    assert_false(presents(moed, "old.pem"));
    daemon_stop(moed);
    free(certificate);
    free(key);
}

/* A daemon that retried the handshake in a loop would use all the CPU time that it could get. */
static void a_stalled_handshake_uses_no_cpu_and_delays_no_shutdown(void **state)
{
    char *certificate = strdup(scratch_path("cert.pem")), *key = strdup(scratch_path("key.pem"));

    (void)state;
    make_certificate(certificate, key);
    struct daemon *moed = daemon_start(LIST("--tls-cert", certificate, "--tls-key", key,
                                            "--header-seconds", "600", "--threads", "1"));
    int stalled = wire_connect(moed), silent = wire_connect(moed);
    assert_true(wire_send(stalled, "\x16\x03\x01", 3)); /* the start of a record's header */
    assert_true(presents(moed, "cert.pem"));

    long before = daemon_cpu_nanoseconds(moed);
    assert_false(wire_readable(stalled, 300));
    assert_in_range(daemon_cpu_nanoseconds(moed) - before, 0, 20 * 1000 * 1000);
    daemon_stop(moed);
    assert_answer(wire_finish(stalled), 0, "");
    assert_answer(wire_finish(silent), 0, "");
    free(certificate);
    free(key);
}

static void it_speaks_tls(void **state)
{
    char *certificate = strdup(scratch_path("cert.pem")), *key = strdup(scratch_path("key.pem"));
    float *x = random_floats(1, (size_t)20000 * 8);

    (void)state;
    make_certificate(certificate, key);
    struct daemon *plain = daemon_start(NULL);
    struct daemon *moed =
        daemon_start(LIST("--tls-cert", certificate, "--tls-key", key, "--max-body-mb", "1"));
    moed->trusted = certificate;
    assert_holds(moed->url, "https://");
    int fd = wire_connect(moed); /* in one piece, since the daemon hangs up on the first */
    assert_true(wire_send_text(fd, "GET /healthz HTTP/1.1\r\nHost: moed\r\n\r\n"));
    assert_answer(wire_finish(fd), 0, "");

    struct answer expected = post_body(plain, FORWARD, tokens_as_npy(x, 20000, 8), NULL);
    assert_same(post_body(moed, FORWARD, tokens_as_npy(x, 20000, 8), NULL), expected);
    assert_error(post_body(moed, FORWARD, tokens_as_json(x, 20000, 8), "Expect:"), 413, "limit");
    daemon_stop(moed);
    daemon_stop(plain);

    assert_exits(LIST("serve", "--port", "0", "--tls-cert", key, "--tls-key", certificate), 1,
                 "are not a PEM certificate");
    assert_exits(LIST("serve", "--tls-cert", certificate), 2, "go together");
    answer_free(expected);
    free(certificate);
    free(key);
    free(x);
}

/* Posts two bad requests whose path, id and body all try to start a line of their own. */
static const char *log_of_forgeries(struct daemon *moed)
{
    size_t start = strlen(daemon_log(moed));
    struct answer answer = daemon_call(moed, "GET", "/a%0d%0aforged%22%ff",
                                       LIST("X-Request-Id: b\"\x1b\xff c"), NULL, 0);

    assert_holds(answer.head, "\r\nX-Request-Id: b\"?? c\r\n");
    assert_error(answer, 404, "/a??forged\"?");
    assert_answer(post_with(moed, NULL), 200, "outputs"); /* which is not logged */
    assert_error(daemon_post(moed, FORWARD, "{\"\\nforged\\u2028\": 1}"), 400, "?forged???");
    return daemon_log(moed) + start;
}

static void each_error_is_one_line_of_text(void **state)
{
    struct daemon *moed = daemon_start(NULL);

    (void)state;
    daemon_await_log(moed, "]]}'\n\n");
    const char *first = log_of_forgeries(moed), *second = strchr(first, '\n') + 1;
    assert_holds(first, "path=\"/a??forged\\\"?\" status=404");
    assert_holds(first, " request_id=\"b\\\"?? c\"\n");
    assert_holds(second, "warning unknown key");
    assert_string_equal(strchr(second, '\n'), "\n");
    daemon_stop(moed);
}

static void the_log_may_be_json_and_have_every_call(void **state)
{
    struct daemon *moed = daemon_start(LIST("--log-format", "json", "--log-requests"));
    static const int expected[] = {0, 0, 0, 404, 200, 400}; /* listening, loading, ready, ... */
    size_t count = 0;

    (void)state;
    assert_holds(log_of_forgeries(moed), "\"request_id\":\"b\\\"?? c\"");
    for (const char *line = moed->log; *line; line = strchr(line, '\n') + 1) {
        json_t *entry = json_loadb(line, strcspn(line, "\n"), JSON_REJECT_DUPLICATES, NULL);
        const char *text;
        int code = 0;
        assert_false(json_unpack(entry, "{ss ss ss s?i}", "time", &text, "level", &text, "message",
                                 &text, "status", &code));
        assert_true(count < COUNT_OF(expected) && code == expected[count++]);
        json_decref(entry);
    }
    assert_int_equal(count, COUNT_OF(expected));
    daemon_stop(moed);
}

/* systemd does not restart after a usage error, which exits 2. A name with an empty label fails
 * without a query to any name server. */
static void a_failed_lookup_is_no_usage_error(void **state)
{
    (void)state;
    assert_exits(LIST("serve", "--host", "no..such"), 1, "cannot listen on --host no..such");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_key_guards_all_but_health),
        cmocka_unit_test(a_key_may_come_from_a_file),
        cmocka_unit_test(beyond_loopback_takes_a_key_or_no_auth),
        cmocka_unit_test(without_a_key_only_local_pages_may_call),
        cmocka_unit_test(without_a_key_only_local_names_are_served),
        cmocka_unit_test(it_listens_on_ipv6),
        cmocka_unit_test(it_listens_on_a_unix_socket),
        cmocka_unit_test(it_speaks_tls),
        cmocka_unit_test(a_stalled_handshake_uses_no_cpu_and_delays_no_shutdown),
        cmocka_unit_test(a_renewed_certificate_needs_no_restart),
        cmocka_unit_test(each_error_is_one_line_of_text),
        cmocka_unit_test(the_log_may_be_json_and_have_every_call),
        cmocka_unit_test(a_failed_lookup_is_no_usage_error),
    };

    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
