/* `make soak`: offers the daemon twice what it can compute, for SOAK_SECONDS, among bad requests,
 * slow clients and disconnects. It judges times, so it needs a machine that is otherwise idle. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

#define FORWARD "/v1/layers/0/forward"

enum {
    WIDTH = 2048,
    SAMPLES = 15,
    PEAK_CLIENTS = 24, /* they fill every batch, and seldom the queue */
    CLIENTS = 192,
    PESTS = 8,
    WINDOW_SECONDS = 10,
};

static const size_t sample_tokens[] = {1, 8, 32, 64, 200};

static struct {
    struct daemon *moed;
    struct body bodies[SAMPLES];
    struct answer expected[SAMPLES];

    double start, interval; /* request n is due at start + n * interval; at once, if 0 */
    atomic_bool stop;
    atomic_size_t offered, tokens, refused, pestered, wrong;
} soak;

static size_t tokens_of(size_t sample)
{
    return sample_tokens[sample % COUNT_OF(sample_tokens)];
}

static void pause_for(double seconds)
{
    if (seconds > 0)
        usleep((useconds_t)(seconds * 1e6));
}

static void expect(bool right, struct answer answer)
{
    if (!right && soak.wrong++ < 10)
        fprintf(stderr, "unexpected reply %ld: %.200s\n", answer.code, answer.body);
    answer_free(answer);
}

static void *be_client(void *unused)
{
    int fd = wire_connect(soak.moed);

    while (!soak.stop) {
        size_t n = soak.offered++, sample = random_word(1, n) % SAMPLES;
        const struct answer *expected = &soak.expected[sample];
        pause_for(soak.start + (double)n * soak.interval - clock_now());
        if (wire_readable(fd, 0)) { /* closed, for want of a first request */
            close(fd);
            fd = wire_connect(soak.moed);
        }
        wire_send_post(fd, FORWARD, soak.bodies[sample]);

        struct answer answer = wire_read(fd);
        soak.refused += answer.code == 503;
        soak.tokens += answer.code == 200 ? tokens_of(sample) : 0;
        if (strstr(answer.head, "Connection: close")) {
            close(fd);
            fd = wire_connect(soak.moed);
        }
        expect(answer.code == 503 || (answer.size == expected->size && answer.code == 200 &&
                                      memcmp(answer.body, expected->body, answer.size) == 0),
               answer);
    }
    close(fd);
    return unused;
}

static void pester(int fd, size_t way, struct body body)
{
    struct answer answer;

    if (way == 0) { /* a broken body */
        body.size /= 2;
        wire_send_post(fd, FORWARD, body);
        answer = wire_read(fd);
        expect(answer.code == 400 || answer.code == 503, answer);
    } else if (way == 1) { /* too large */
        wire_send_head(fd, FORWARD, "", (size_t)1 << 40);
        answer = wire_read(fd);
        expect(answer.code == 413, answer);
    } else if (way == 2) { /* slow headers */
        wire_send_text(fd, "GET /healthz HTTP/1.1\r\n");
        while (!wire_readable(fd, 200))
            wire_send_text(fd, "A: b\r\n");
    } else if (way == 3) { /* a slow body */
        wire_send_head(fd, FORWARD, "", 1 << 20);
        while (!wire_readable(fd, 200))
            wire_send_text(fd, " ");
    } else if (way == 4) { /* gone in mid-upload */
        wire_send_head(fd, FORWARD, "", body.size);
        wire_send(fd, body.bytes, body.size / 2);
    } else { /* gone while queued, or never reading the reply */
        wire_send_post(fd, FORWARD, body);
        pause_for(way == 5 ? 0.02 : 3);
    }
}

static void *be_pest(void *unused)
{
    while (!soak.stop) {
        size_t n = soak.pestered++;
        int fd = wire_connect(soak.moed);
        pester(fd, n % 7, soak.bodies[n % SAMPLES]);
        close(fd);
        pause_for(0.1);
    }
    return unused;
}

struct window {
    double tokens_per_second, slowest_health;
    size_t resident_kib;
};

static struct window watch(double seconds)
{
    struct window window = {0};
    double start = clock_now();
    size_t tokens = soak.tokens;

    for (double asked; (asked = clock_now()) < start + seconds; pause_for(0.05)) {
        int fd = wire_connect(soak.moed);
        wire_send_text(fd, "GET /healthz HTTP/1.1\r\n\r\n");
        assert_answer(wire_finish(fd), 200, "ok");
        window.slowest_health = fmax(window.slowest_health, clock_now() - asked);
        window.resident_kib = max_size(window.resident_kib, daemon_status(soak.moed, "VmRSS"));
    }
    window.tokens_per_second = (double)(soak.tokens - tokens) / (clock_now() - start);
    printf("%9.0f tokens/s   /healthz within %5.1f ms   %6zu MiB resident\n",
           window.tokens_per_second, window.slowest_health * 1e3, window.resident_kib >> 10);
    fflush(stdout);
    return window;
}

static void offer(double interval, size_t clients, size_t pests, struct window *windows,
                  size_t count)
{
    pthread_t threads[CLIENTS + PESTS];

    soak.stop = false;
    soak.offered = soak.refused = 0;
    soak.start = clock_now();
    soak.interval = interval;
    for (size_t i = 0; i < clients + pests; i++)
        assert_false(pthread_create(&threads[i], NULL, i < clients ? be_client : be_pest, NULL));
    pause_for(1); /* for the queue to fill */
    for (size_t i = 0; i < count; i++)
        windows[i] = watch(WINDOW_SECONDS);
    soak.stop = true;
    for (size_t i = 0; i < clients + pests; i++)
        pthread_join(threads[i], NULL);
}

/* Returns the mean size of a request, in tokens. */
static double record_idle_replies(void)
{
    struct body (*const formats[])(const float *, size_t, size_t) = {tokens_as_json, tokens_as_npy,
                                                                     tokens_as_safetensors};
    double total = 0;

    for (size_t i = 0; i < SAMPLES; i++) {
        float *x = random_floats(i, tokens_of(i) * WIDTH);
        soak.bodies[i] = formats[i % COUNT_OF(formats)](x, tokens_of(i), WIDTH);
        soak.expected[i] = wire_finish(wire_post(soak.moed, FORWARD, soak.bodies[i]));
        assert_int_equal(soak.expected[i].code, 200);
        total += (double)tokens_of(i);
        free(x);
    }
    return total / SAMPLES;
}

static void judge(struct window peak, const struct window *windows, size_t count)
{
    double mean = 0, least = INFINITY, health = 0;
    size_t resident[2] = {0}; /* in each half of the run */

    for (size_t i = 0; i < count; i++) {
        mean += windows[i].tokens_per_second / peak.tokens_per_second / (double)count;
        least = fmin(least, windows[i].tokens_per_second / peak.tokens_per_second);
        health = fmax(health, windows[i].slowest_health);
        resident[2 * i / count] = max_size(resident[2 * i / count], windows[i].resident_kib);
    }
    printf("%zu requests, %zu refused with 503, %zu wrong or unanswered, beside %zu rude ones\n"
           "throughput %.0f%% of the peak, and %.0f%% at the least; /healthz within %.0f ms\n"
           "at most %zu MiB resident in the first half, and %zu MiB in the second\n",
           (size_t)soak.offered, (size_t)soak.refused, (size_t)soak.wrong, (size_t)soak.pestered,
           mean * 100, least * 100, health * 1e3, resident[0] >> 10, resident[1] >> 10);
    assert_int_equal(soak.wrong, 0);
    assert_true(soak.refused > 0);
    assert_true(mean >= 0.85);
    assert_true(health <= 0.1);
    assert_true(resident[1] <= resident[0] + resident[0] / 20);
}

static void it_keeps_serving_at_twice_its_capacity(void **state)
{
    const char *seconds = getenv("SOAK_SECONDS");
    size_t count = max_size(2, strtoul(seconds ? seconds : "600", NULL, 10) / WINDOW_SECONDS);
    struct window peak, *windows = calloc(count, sizeof *windows);

    (void)state;
    soak.moed = daemon_start(LIST("preset:qwen3-30b-a3b", "--max-queue-tokens", "4096",
                                  "--header-seconds", "2", "--transfer-seconds", "2"));
    double tokens = record_idle_replies();
    puts("At its peak:");
    offer(0, PEAK_CLIENTS, 0, &peak, 1);
    puts("At twice that:");
    offer(tokens / (2 * peak.tokens_per_second), CLIENTS, PESTS, windows, count);
    daemon_await_figure(soak.moed, "memory", "buffer_bytes", 0, 0);
    daemon_stop(soak.moed);
    judge(peak, windows, count);
    free(windows);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(it_keeps_serving_at_twice_its_capacity)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
