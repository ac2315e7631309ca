#include "tests/support/daemon.h"

#include <ctype.h>
#include <curl/curl.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "tests/support/test.h"

enum { MAX_ARGUMENTS = 48, PATIENCE_SECONDS = 60 };

void assert_holds(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("expected \"%s\" in: %.800s", part, text);
}

static bool is_assignment(const char *argument)
{
    return argument && isupper((unsigned char)*argument) && strchr(argument, '=');
}

static const char *path_in(const char *variable, const char *fallback)
{
    const char *path = getenv(variable);

    return path ? path : fallback;
}

/* Runs `env ASSIGNMENTS... program command... OTHER_ARGUMENTS...`, where the assignments are the
 * leading arguments of the form NAME=VALUE. The process's stdout and stderr go to the descriptor
 * output, or if that is -1, to the file that daemon_log reads. */
static struct daemon *spawn(const char *program, const char *const *command,
                            const char *const *arguments, int output)
{
    struct daemon *daemon = calloc(1, sizeof *daemon);
    const char *line[MAX_ARGUMENTS] = {"env"};
    size_t count = 1;

    while (arguments && is_assignment(*arguments))
        line[count++] = *arguments++;
    line[count++] = program;
    while (command && *command)
        line[count++] = *command++;
    while (arguments && *arguments)
        line[count++] = *arguments++;

    daemon->log_fd = memfd_create("log", MFD_CLOEXEC);
    assert_int_equal(fcntl(daemon->log_fd, F_SETFL, O_APPEND), 0);
    daemon->pid = fork();
    if (daemon->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(output < 0 ? daemon->log_fd : output, STDOUT_FILENO);
        dup2(STDOUT_FILENO, STDERR_FILENO);
        unsetenv("MOED_API_KEY");
        execvp(line[0], (char *const *)line);
        _exit(127);
    }
    assert_true(daemon->pid > 0);
    return daemon;
}

struct daemon *daemon_spawn_into(int output, const char *const *arguments)
{
    return spawn(path_in("MOED", "build/moed"), NULL, arguments, output);
}

struct daemon *daemon_spawn(const char *const *arguments)
{
    return daemon_spawn_into(-1, arguments);
}

struct daemon *load_spawn(const char *const *arguments)
{
    return spawn(path_in("MOED_LOAD", "build/moed-load"), NULL, arguments, -1);
}

const char *daemon_log(struct daemon *daemon)
{
    struct stat file;

    assert_int_equal(fstat(daemon->log_fd, &file), 0);
    free(daemon->log);
    daemon->log = calloc((size_t)file.st_size + 1, 1);
    assert_int_equal(pread(daemon->log_fd, daemon->log, (size_t)file.st_size, 0), file.st_size);
    return daemon->log;
}

static bool has_exited(const struct daemon *daemon)
{
    siginfo_t child = {0};

    waitid(P_PID, (id_t)daemon->pid, &child, WEXITED | WNOHANG | WNOWAIT);
    return daemon->pid == 0 || child.si_pid != 0;
}

const char *daemon_await_log(struct daemon *daemon, const char *text)
{
    for (double deadline = clock_now() + PATIENCE_SECONDS;; usleep(1000)) {
        bool hopeless = has_exited(daemon) || clock_now() > deadline;
        const char *found = strstr(daemon_log(daemon), text);
        if (found)
            return found;
        if (hopeless)
            fail_msg("the daemon never logged \"%s\": %.2000s", text, daemon->log);
    }
}

struct daemon *daemon_launch(const char *const *arguments)
{
    struct daemon *daemon =
        spawn(path_in("MOED", "build/moed"), LIST("serve", "--port", "0"), arguments, -1);
    const char *url = daemon_await_log(daemon, "listening on ") + strlen("listening on ");

    snprintf(daemon->url, sizeof daemon->url, "%.*s", (int)strcspn(url, "\"\n"), url);
    if (starts_with(url, "unix://")) {
        snprintf(daemon->unix_path, sizeof daemon->unix_path, "%.127s",
                 daemon->url + strlen("unix://"));
        snprintf(daemon->url, sizeof daemon->url, "http://localhost");
    } else {
        daemon->port = (unsigned)strtoul(strrchr(daemon->url, ':') + 1, NULL, 10);
    }
    return daemon;
}

struct daemon *daemon_start(const char *const *arguments)
{
    struct daemon *daemon = daemon_launch(arguments);

    daemon_await_log(daemon, "ready after");
    return daemon;
}

/* The log's last 8,000 bytes. */
static const char *log_tail(struct daemon *daemon)
{
    size_t size = strlen(daemon_log(daemon));

    return daemon->log + size - min_size(size, 8000);
}

int daemon_wait(struct daemon *daemon)
{
    int status = 0;

    for (double deadline = clock_now() + PATIENCE_SECONDS; !has_exited(daemon); usleep(1000))
        if (clock_now() > deadline)
            kill(daemon->pid, SIGKILL);
    assert_true(daemon->pid > 0 && waitpid(daemon->pid, &status, 0) == daemon->pid);
    daemon->pid = 0;
    if (!WIFEXITED(status)) {
        fputs(log_tail(daemon), stderr);
        fail_msg("the daemon died of signal %d", WTERMSIG(status));
    }
    return WEXITSTATUS(status);
}

void daemon_stop(struct daemon *daemon)
{
    if (daemon->pid > 0 && kill(daemon->pid, SIGTERM) == 0 && daemon_wait(daemon) != 0) {
        fputs(log_tail(daemon), stderr);
        fail_msg("%s", "the daemon did not exit with 0");
    }
    curl_easy_cleanup(daemon->curl);
    close(daemon->log_fd);
    free(daemon->log);
    free(daemon);
}

size_t daemon_status(const struct daemon *daemon, const char *name)
{
    char path[64], *text = NULL;
    struct error err;
    size_t size;

    snprintf(path, sizeof path, "/proc/%d/status", daemon->pid);
    assert_ok(file_read(path, 1 << 16, &text, &size, &err));
    const char *line = text ? strstr(text, name) : NULL;
    size_t number = line ? strtoull(line + strlen(name) + 1, NULL, 10) : 0;
    assert_non_null(line);
    free(text);
    return number;
}

long daemon_cpu_nanoseconds(const struct daemon *daemon)
{
    struct timespec used;
    clockid_t clock;

    assert_int_equal(clock_getcpuclockid(daemon->pid, &clock), 0);
    assert_int_equal(clock_gettime(clock, &used), 0);
    return used.tv_sec * 1000000000 + used.tv_nsec;
}

void assert_ends(struct daemon *daemon, int code, const char *text)
{
    int exited = daemon_wait(daemon);
    const char *log = daemon_log(daemon);

    assert_holds(log, text);
    assert_int_equal(exited, code);
    assert_string_equal(strchr(log, '\n'), "\n");
    daemon_stop(daemon);
}

void assert_exits(const char *const *arguments, int code, const char *text)
{
    assert_ends(daemon_spawn(arguments), code, text);
}

struct answer daemon_call(struct daemon *daemon, const char *method, const char *path,
                          const char *const *headers, const void *body, size_t size)
{
    struct answer answer = {0};
    FILE *head = fmemopen(answer.head, sizeof answer.head - 1, "w");
    FILE *reply = open_memstream(&answer.body, &answer.size);
    CURL *curl = daemon->curl = daemon->curl ? daemon->curl : curl_easy_init();
    struct curl_slist *lines = NULL;
    char url[1024];

    snprintf(url, sizeof url, "%s%s", daemon->url, path);
    while (headers && *headers)
        lines = curl_slist_append(lines, *headers++);
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)PATIENCE_SECONDS);
    curl_easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, *daemon->unix_path ? daemon->unix_path : NULL);
    curl_easy_setopt(curl, CURLOPT_CAINFO, daemon->trusted);
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, method);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(strcmp(method, "HEAD") == 0));
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, lines);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, head);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, reply);
    if (body) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)size);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
    }

    CURLcode result = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &answer.code);
    curl_slist_free_all(lines);
    fclose(head);
    fclose(reply);
    if (result != CURLE_OK) {
        fputs(log_tail(daemon), stderr);
        fail_msg("%s %s: %s", method, url, curl_easy_strerror(result));
    }
    return answer;
}

struct answer daemon_get(struct daemon *daemon, const char *path)
{
    return daemon_call(daemon, "GET", path, NULL, NULL, 0);
}

struct answer daemon_post(struct daemon *daemon, const char *path, const char *text)
{
    return daemon_call(daemon, "POST", path, NULL, text, strlen(text));
}

size_t daemon_figure(struct daemon *daemon, const char *group, const char *name)
{
    json_t *stats = answer_json(daemon_get(daemon, "/v1/stats"));
    double figure = 0;

    assert_int_equal(json_unpack(stats, "{s{sF}}", group, name, &figure), 0);
    json_decref(stats);
    return (size_t)figure;
}

void daemon_await_figure(struct daemon *daemon, const char *group, const char *name, size_t least,
                         size_t most)
{
    for (double deadline = clock_now() + PATIENCE_SECONDS;; usleep(1000)) {
        size_t figure = daemon_figure(daemon, group, name);
        if (figure >= least && figure <= most)
            return;
        if (clock_now() > deadline)
            fail_msg("%s.%s is %zu, not %zu to %zu", group, name, figure, least, most);
    }
}

void answer_free(struct answer answer)
{
    free(answer.body);
}

/* Expects a JSON reply with this status code, frees the answer, and returns its parsed body. */
static json_t *parse_body(struct answer answer, long code)
{
    json_t *json = json_loadb(answer.body, answer.size, 0, NULL);

    if (answer.code != code || !json)
        fail_msg("expected JSON with %ld, but got %ld: %.500s", code, answer.code, answer.body);
    assert_holds(answer.head, "Content-Type: application/json");
    answer_free(answer);
    return json;
}

json_t *answer_json(struct answer answer)
{
    return parse_body(answer, 200);
}

void assert_answer(struct answer answer, long code, const char *text)
{
    if (answer.code != code)
        fail_msg("expected %ld, but got %ld: %.500s", code, answer.code, answer.body);
    assert_holds(answer.body, text);
    answer_free(answer);
}

void assert_error(struct answer answer, long code, const char *text)
{
    json_t *json = parse_body(answer, code);
    const char *message = "";

    assert_int_equal(json_unpack(json, "{ss!}", "error", &message), 0);
    assert_holds(message, text);
    if (code == 503)
        assert_holds(answer.head, "Retry-After: ");
    json_decref(json);
}
