/* Fails each allocation that a request or a library call causes, one at a time, in jansson and
 * libmicrohttpd too. Also shows that running a batch allocates nothing.
 *
 * This program replaces every allocator of the C library. It is also the daemon under test: run as
 * `serve`, it shares its counters with the test that started it.
 */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <omp.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/pages.h"
#include "server/commands/commands.h"
#include "tests/support/gguf_tensor.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

/* The allocators run before a sanitizer is ready. */
#define UNSANITIZED __attribute__((no_sanitize("address", "undefined")))

enum { COUNTERS_FD = 100, WIDTH = 8, MANY = 5000 };

/* Allocations are counted only while the countdown is above 0. */
static struct counters {
    atomic_int countdown;      /* each allocation lowers it, and the one that reaches 0 fails */
    atomic_int on_main_thread; /* which in the daemon is the thread that runs batches */
} * counters;

static bool is_watched; /* false in a test that is the daemon's client */

/* Allocators --------------------------------------------------------------------------------- */

/* Declares the allocator that this program's own replaces: a sanitizer's, or else glibc's. */
#define DECLARE_REAL(name, ...)       \
    void *__libc_##name(__VA_ARGS__); \
    __attribute__((weak)) void *__interceptor_##name(__VA_ARGS__)
#define REAL(name) (__interceptor_##name ? __interceptor_##name : __libc_##name)

DECLARE_REAL(malloc, size_t size);
DECLARE_REAL(calloc, size_t count, size_t size);
DECLARE_REAL(realloc, void *old, size_t size);
DECLARE_REAL(memalign, size_t alignment, size_t size);

UNSANITIZED static void *library_of(const void *code)
{
    Dl_info info;

    return dladdr(code, &info) ? info.dli_fbase : NULL;
}

/* Counts an allocation by the code at that address, and says whether it is to fail. An OpenMP
 * runtime ends the process when it gets no memory, so its allocations are neither counted nor
 * failed. It makes one for each new team, including a team of one thread. */
UNSANITIZED static bool fails_for(const void *caller)
{
    if (!is_watched || counters->countdown <= 0)
        return false;
    if (library_of(caller) == library_of(omp_get_wtime))
        return false;
    counters->on_main_thread += gettid() == getpid();
    if (--counters->countdown != 0)
        return false;
    errno = ENOMEM;
    return true;
}

#define FAILS() fails_for(__builtin_return_address(0))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,performance-no-int-to-ptr)
UNSANITIZED void *malloc(size_t size)
{
    return FAILS() ? NULL : REAL(malloc)(size);
}

/* The array for poll is spared. It belongs to no request, and libmicrohttpd answers its failure by
 * waiting for the next event on any connection, which here never comes. */
UNSANITIZED void *calloc(size_t count, size_t size)
{
    return size != sizeof(struct pollfd) && FAILS() ? NULL : REAL(calloc)(count, size);
}

UNSANITIZED void *realloc(void *old, size_t size)
{
    return FAILS() ? NULL : REAL(realloc)(old, size);
}

UNSANITIZED void *reallocarray(void *old, size_t count, size_t size)
{
    return __builtin_mul_overflow(count, size, &size) || FAILS() ? NULL : REAL(realloc)(old, size);
}

UNSANITIZED void *memalign(size_t alignment, size_t size)
{
    return FAILS() ? NULL : REAL(memalign)(alignment, size);
}

UNSANITIZED void *aligned_alloc(size_t alignment, size_t size)
{
    return FAILS() ? NULL : REAL(memalign)(alignment, size);
}

UNSANITIZED int posix_memalign(void **memory, size_t alignment, size_t size)
{
    *memory = FAILS() ? NULL : REAL(memalign)(alignment, size);
    return *memory ? 0 : ENOMEM;
}

UNSANITIZED void *mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset)
{
    return FAILS() ? MAP_FAILED
                   : (void *)syscall(SYS_mmap, at, size, protection, flags, fd, offset);
}

/* Nothing here asks for a fixed address, which would be a fifth argument. */
UNSANITIZED void *mremap(void *old, size_t size, size_t new_size, int flags, ...)
{
    return FAILS() ? MAP_FAILED : (void *)syscall(SYS_mremap, old, size, new_size, flags);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,performance-no-int-to-ptr)

static void start_counting(void)
{
    counters->on_main_thread = 0;
    counters->countdown = INT_MAX;
}

/* Returns the number of allocations since start_counting. */
static int stop_counting(void)
{
    return INT_MAX - atomic_exchange(&counters->countdown, 0);
}

/* The daemon --------------------------------------------------------------------------------- */

/* Sends a request again and again. Its first allocation fails, then its second, and so on. Every
 * attempt must get the usual reply or a 503. The budget is too small to keep large buffers from one
 * attempt to the next. The body is freed. */
static void fail_each_allocation(const char *path, struct body body, long usual_code)
{
    struct daemon *moed = daemon_start(
        LIST("--threads", "1", "--log-requests", "--max-body-mb", "1", "--max-buffer-mb", "4"));
    const char *method = body.bytes ? "POST" : "GET", *const *headers = LIST(body.content_type);
    struct answer usual = daemon_call(moed, method, path, headers, body.bytes, body.size);
    size_t refused = 0;

    assert_int_equal(usual.code, usual_code);
    for (int nth = 1, left = 0; left <= 0; nth++) {
        answer_free(daemon_get(moed, "/healthz")); /* opens the connection, if it was closed */
        counters->countdown = nth;
        struct answer answer = daemon_call(moed, method, path, headers, body.bytes, body.size);
        left = atomic_exchange(&counters->countdown, 0);
        refused += answer.code == 503;
        if (answer.code == 503)
            assert_error(answer, 503, "out of memory");
        else if (usual_code == 200)
            assert_same(answer, usual);
        else
            assert_answer(answer, usual_code, usual.body);
    }
    assert_true(refused >= 3);
    daemon_await_figure(moed, "memory", "buffer_bytes", 0, 0);
    answer_free(usual);
    free(body.bytes);
    daemon_stop(moed);
}

static void in_each_body_format(void **state)
{
    float *x = random_floats(1, (size_t)MANY * WIDTH);

    (void)state;
    fail_each_allocation("/v1/layers/0/forward", tokens_as_json(x, 2, WIDTH), 200);
    fail_each_allocation("/v1/layers/0/forward", tokens_as_json(x, MANY, WIDTH), 200);
    fail_each_allocation("/v1/layers/0/forward", tokens_as_safetensors(x, 2, WIDTH), 200);
    fail_each_allocation("/v1/layers/0/route?top_k=3", tokens_as_npy(x, 2, WIDTH), 200);
    fail_each_allocation("/v1/layers/0/forward", tokens_as_json(x, 2, WIDTH - 1), 400);
    free(x);
}

static void in_a_description(void **state)
{
    (void)state;
    fail_each_allocation("/v1/layers/0", (struct body){0}, 200);
}

static void the_daemons_compute_thread_allocates_nothing(UNUSED void **state)
{
    struct daemon *moed = daemon_start(LIST("--threads", "2"));
    float *x = random_floats(1, (size_t)MANY * WIDTH);

    start_counting();
    for (size_t tokens = 1; tokens <= MANY; tokens *= 8)
        assert_answer(
            post_body(moed, "/v1/layers/0/forward", tokens_as_json(x, tokens, WIDTH), NULL), 200,
            "outputs");
    assert_true(stop_counting() > 0); /* the HTTP threads' */
    assert_int_equal(counters->on_main_thread, 0);
    free(x);
    daemon_stop(moed);
}

/* The library -------------------------------------------------------------------------------- */

static char error[MOED_ERROR_BYTES];

static int start_watching(UNUSED void **state)
{
    is_watched = true;
    return 0;
}

static int stop_watching(UNUSED void **state)
{
    is_watched = false;
    counters->countdown = 0;
    return 0;
}

/* Without this, a count of zero would prove nothing. */
static void every_allocator_is_counted(UNUSED void **state)
{
    void *aligned = NULL;

    start_counting();
    void *volatile blocks[] = {calloc(1, 1), realloc(malloc(1), 2), reallocarray(NULL, 1, 1),
                               memalign(64, 1), aligned_alloc(64, 64)};
    assert_int_equal(posix_memalign(&aligned, 64, 1), 0);
    pages_free(pages_grow(pages_alloc(1), 1, 2), 2);
    assert_int_equal(stop_counting(), 9);
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
    free(aligned);
}

/* Runs every operation, on from 1 to 4,096 tokens, with the largest top_k and with the model's own.
 */
static void run_every_operation(struct moed_workspace *workspace,
                                const struct moed_layer_info *layer)
{
    enum { MOST_TOKENS = 4096, MOST_TOP_K = 8, MOST_WIDTH = 64 };
    static float x[MOST_TOKENS * MOST_WIDTH], y[MOST_TOKENS * MOST_TOP_K * MOST_WIDTH];
    static float weights[MOST_TOKENS * MOST_TOP_K];
    static int32_t experts[MOST_TOKENS * MOST_TOP_K];
    struct moed_span span = {.x = x, .y = y, .experts = experts, .weights = weights};

    assert_true(max_size(layer->d_model, layer->d_hidden) <= MOST_WIDTH);
    assert_true(layer->max_top_k <= MOST_TOP_K);
    for (span.tokens = 1; span.tokens <= MOST_TOKENS; span.tokens *= 16)
        for (span.top_k = 0; span.top_k <= layer->max_top_k; span.top_k += layer->max_top_k)
            for (span.operation = MOED_FORWARD; span.operation <= MOED_PROJECT; span.operation++)
                assert_int_equal(moed_run(workspace, layer->handle, &span, 1, error), MOED_OK);
}

/* The count starts before the workspace's first batch, and covers every thread. */
static void a_batch_allocates_nothing(UNUSED void **state)
{
    const char *const models[] = {"tests/fixtures/qwen2_moe", "tests/fixtures/int4-zeros"};

    for (size_t m = 0; m < COUNT_OF(models); m++) {
        struct moed_options options = {.model = models[m]};
        struct moed_workspace *workspace = NULL;
        struct moed_model *model = NULL;

        assert_int_equal(moed_open(&options, &model, error), MOED_OK);
        assert_int_equal(moed_load(model, 2, NULL, NULL, error), MOED_OK);
        assert_int_equal(moed_workspace_create(model, 2, 0, &workspace, error), MOED_OK);
        start_counting();
        for (size_t i = 0; i < moed_describe(model)->layer_count; i++)
            run_every_operation(workspace, &moed_describe(model)->layers[i]);
        assert_int_equal(stop_counting(), 0);
        moed_workspace_destroy(workspace);
        moed_close(model);
    }
}

/* One token through one expert. */
struct trial {
    const char *model; /* or NULL, for a layer whose up and down matrices are both tensor */
    const struct moed_tensor *tensor;
    float y[256];
};

/* Makes a layer and a workspace, runs the token, and frees all. Returns the first failure. */
static int run_trial(struct trial *trial)
{
    static const float x[COUNT_OF(trial->y)] = {1, -2, 3};
    const struct moed_activation gelu = {.function = MOED_GELU};
    struct moed_span span = {MOED_EXPERTS, 1, 1, x, trial->y, (int32_t[]){1}, .activation = &gelu};
    struct moed_workspace *workspace = NULL;
    struct moed_matrices *matrices = NULL;
    struct moed_model *model = NULL;
    struct moed_layer *layer = NULL;
    int status;

    if (trial->model) {
        status = moed_open(&(struct moed_options){.model = trial->model}, &model, error);
        status = status ? status : moed_load(model, 1, NULL, NULL, error);
    } else {
        status = moed_pack(trial->tensor, &(struct moed_packing){.threads = 1}, &matrices, error);
        const struct moed_linear linears[] = {{0}, {.matrices = matrices}, {.matrices = matrices}};
        status = status ? status : moed_layer_create(linears, &layer, error);
    }
    status = status ? status : moed_workspace_create(model, 1, 1, &workspace, error);
    if (status == MOED_OK)
        status = moed_run(workspace, model ? moed_describe(model)->layers->handle : layer, &span, 1,
                          error);
    moed_workspace_destroy(workspace);
    moed_layer_destroy(layer);
    moed_matrices_destroy(matrices);
    moed_close(model);
    return status;
}

/* Every attempt must give the usual result, or say that memory ran out. It may instead blame the
 * model's file, since jansson reports a lack of memory as it does a syntax error. */
static void fail_each_allocation_of(struct trial usual)
{
    size_t refused = 0;

    assert_int_equal(run_trial(&usual), MOED_OK);
    for (int nth = 1, left = 0; left <= 0; nth++) {
        struct trial trial = {usual.model, usual.tensor, {0}};
        counters->countdown = nth;
        int status = run_trial(&trial);
        left = atomic_exchange(&counters->countdown, 0);
        refused += status == MOED_ERR_MEMORY;
        if (status == MOED_OK)
            assert_memory_equal(trial.y, usual.y, sizeof usual.y);
        else if (status != MOED_ERR_MEMORY && !(usual.model && strstr(error, usual.model)))
            fail_msg("allocation %d failed, and gave status %d: %s", nth, status, error);
    }
    assert_true(refused >= 5);
}

static void in_the_library(UNUSED void **state)
{
    struct random_tensor square = random_tensor_create("BF16", 2, 64, 64, 0);

    fail_each_allocation_of((struct trial){.tensor = &square.tensor});
    fail_each_allocation_of((struct trial){.model = "tests/fixtures/mixtral-sharded"});
    fail_each_allocation_of((struct trial){.model = "tests/fixtures/gguf-llama-moe/model.gguf"});
    random_tensor_destroy(&square);
}

static int be_daemon(char **arguments)
{
    struct options options;
    struct error err;

    is_watched = true;
    return options_parse(COMMAND_SERVE, arguments, environ, &options, &err) != OK ||
           serve(&options, &err) != OK;
}

int main(int count, char **arguments)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(in_each_body_format),
        cmocka_unit_test(in_a_description),
        cmocka_unit_test(the_daemons_compute_thread_allocates_nothing),
        cmocka_unit_test_setup_teardown(every_allocator_is_counted, start_watching, stop_watching),
        cmocka_unit_test_setup_teardown(a_batch_allocates_nothing, start_watching, stop_watching),
        cmocka_unit_test_setup_teardown(in_the_library, start_watching, stop_watching),
    };

    if (count == 1 && (dup2(memfd_create("counters", 0), COUNTERS_FD) < 0 ||
                       ftruncate(COUNTERS_FD, sizeof *counters) != 0))
        return EXIT_FAILURE;
    counters = mmap(NULL, sizeof *counters, PROT_READ | PROT_WRITE, MAP_SHARED, COUNTERS_FD, 0);
    if (count > 1)
        return be_daemon(arguments + 2);
    setenv("MOED", arguments[0], true);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
