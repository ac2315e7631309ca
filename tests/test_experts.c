/* POST /v1/layers/{n}/experts, against the same arithmetic done here in double.
 *
 * The block has biases, which a projection must leave out, and a shared expert, which no call here
 * may run. Its batches hold 4 tokens, so that most requests are run in slices.
 */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "tests/support/bodies.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

#define CALL      "/v1/layers/0/experts"
#define NEWCOMER  "tests/fixtures/experts-only-varied"
#define ONE_TOKEN "\"tokens\": [1, 2, 3, 4, 5, 6, 7, 8]"

enum { D_MODEL = 8, D_HIDDEN = 40, EXPERTS = 5, TOKENS = 23, TOP_K = 3, PAIRS = TOKENS * TOP_K };
enum { GATE, UP, DOWN, PROJECTIONS };
enum { MATRIX_VALUES = D_MODEL * D_HIDDEN, MAX_PIECES_OF_BLOCK = (EXPERTS + 1) * 6 + 1 };

static const char *const names[PROJECTIONS] = {"gate", "up", "down"};
static const size_t rows[PROJECTIONS] = {D_HIDDEN, D_HIDDEN, D_MODEL};
static const size_t cols[PROJECTIONS] = {D_MODEL, D_MODEL, D_HIDDEN};

static struct daemon *moed;
static float *matrices[PROJECTIONS], *biases[PROJECTIONS]; /* the routed experts, then the shared */
static float *x, *weights;                                 /* x has TOKENS rows of either width */
static int32_t experts[PAIRS];

static struct piece floats(const char *name, const float *values, size_t count, size_t width)
{
    struct piece piece = {name, "F32", "", values, count * width * sizeof *values};

    snprintf(piece.shape, sizeof piece.shape, "[%zu,%zu]", count, width);
    return piece;
}

static void write_block(void)
{
    static const char config[] = "{\"d_model\": 8, \"d_hidden\": 40, \"experts\": 5, \"top_k\": 2, "
                                 "\"bias\": true, \"d_shared\": 40}";
    static char keys[MAX_PIECES_OF_BLOCK][64];
    struct piece pieces[MAX_PIECES_OF_BLOCK] = {
        floats("layers.0.mlp.gate.weight", x, EXPERTS, D_MODEL)};
    size_t n = 1;

    for (size_t e = 0; e <= EXPERTS; e++) {
        char owner[24] = "shared_expert";
        if (e < EXPERTS)
            snprintf(owner, sizeof owner, "experts.%zu", e);
        for (size_t p = 0; p < PROJECTIONS; p++, n += 2) {
            snprintf(keys[n], sizeof *keys, "layers.0.mlp.%s.%s_proj.weight", owner, names[p]);
            snprintf(keys[n + 1], sizeof *keys, "layers.0.mlp.%s.%s_proj.bias", owner, names[p]);
            pieces[n] = floats(keys[n], matrices[p] + e * MATRIX_VALUES, rows[p], cols[p]);
            pieces[n + 1] = floats(keys[n + 1], biases[p] + e * rows[p], 1, rows[p]);
            snprintf(pieces[n + 1].shape, sizeof pieces->shape, "[%zu]", rows[p]);
        }
    }
    struct body file = safetensors_body(pieces, n);
    scratch_write("model.safetensors", file.bytes, file.size);
    scratch_write("config.json", config, strlen(config));
    free(file.bytes);
}

static int start(void **state)
{
    for (size_t p = 0; p < PROJECTIONS; p++) {
        matrices[p] = random_floats(1 + p, (size_t)(EXPERTS + 1) * MATRIX_VALUES);
        biases[p] = random_floats(11 + p, (EXPERTS + 1) * rows[p]);
    }
    x = random_floats(21, (size_t)TOKENS * D_HIDDEN);
    weights = random_floats(22, PAIRS);
    for (int i = 0; i < PAIRS; i++)
        experts[i] = (i / TOP_K * 3 + i % TOP_K * 2) % EXPERTS;
    scratch_create(state);
    write_block();
    moed = daemon_start(
        LIST(scratch_path(""), "--max-batch-tokens", "4", "--max-queue-tokens", "100"));
    return 0;
}

static int stop(void **state)
{
    daemon_stop(moed);
    for (size_t p = 0; p < PROJECTIONS; p++) {
        free(matrices[p]);
        free(biases[p]);
    }
    free(x);
    free(weights);
    return scratch_remove(state);
}

/* The reference ------------------------------------------------------------------------------ */

typedef double activation(double gate, double up);

static double swiglu(double gate, double up)
{
    return gate / (1 + exp(-gate)) * up;
}

static double reglu(double gate, double up)
{
    return fmax(gate, 0) * up;
}

/* gpt-oss's form, with a limit of 3 so that these weights reach it. */
static double clamped_swiglu(double gate, double up)
{
    gate = fmin(gate, 3);
    return gate / (1 + exp(-1.702 * gate)) * (fmax(fmin(up, 3), -3) + 1);
}

/* One matrix of a pair's expert, times the pair's token. */
static void project(size_t p, size_t pair, double *out)
{
    const float *matrix = matrices[p] + (size_t)experts[pair] * MATRIX_VALUES;

    for (size_t r = 0; r < rows[p]; r++) {
        out[r] = 0;
        for (size_t c = 0; c < cols[p]; c++)
            out[r] += (double)matrix[r * cols[p] + c] * x[pair / TOP_K * cols[p] + c];
    }
}

/* Adds weight times the output of a pair's expert to out. */
static void add_expert(size_t pair, activation *activate, double weight, double *out)
{
    const size_t e = (size_t)experts[pair];
    double gate[D_HIDDEN], up[D_HIDDEN];

    project(GATE, pair, gate);
    project(UP, pair, up);
    for (size_t r = 0; r < D_MODEL; r++) {
        double sum = biases[DOWN][e * D_MODEL + r];
        for (size_t h = 0; h < D_HIDDEN; h++)
            sum += matrices[DOWN][e * MATRIX_VALUES + r * D_HIDDEN + h] *
                   activate(gate[h] + biases[GATE][e * D_HIDDEN + h],
                            up[h] + biases[UP][e * D_HIDDEN + h]);
        out[r] += weight * sum;
    }
}

/* Checks and frees a reply in safetensors, which must hold outputs and nothing else. */
static void assert_outputs(struct answer answer, const char *shape, const double *expected)
{
    struct piece outputs = answer_piece(&answer, "outputs");
    const float *y = outputs.data;
    double difference = 0, norm = 0;

    assert_string_equal(outputs.shape, shape);
    assert_null(memmem(answer.body, answer.size, "\"experts\"", strlen("\"experts\"")));
    for (size_t i = 0; i < outputs.size / sizeof *y; i++) {
        difference += pow(y[i] - expected[i], 2);
        norm += pow(expected[i], 2);
    }
    if (!(sqrt(difference / norm) < 1e-5))
        fail_msg("the outputs are off by %g", sqrt(difference / norm));
    answer_free(answer);
}

/* The tests ---------------------------------------------------------------------------------- */

static struct answer post(const char *path, size_t width, bool with_weights, const char *header)
{
    const struct piece pieces[] = {floats("tokens", x, TOKENS, width),
                                   {"experts", "I32", "[23,3]", experts, sizeof experts},
                                   floats("weights", weights, TOKENS, TOP_K)};

    return post_body(moed, path, safetensors_body(pieces, with_weights ? 3 : 2), header);
}

static void check_activation(const char *path, activation *activate)
{
    double merged[TOKENS][D_MODEL] = {0}, unmerged[PAIRS][D_MODEL] = {0};

    for (size_t pair = 0; pair < PAIRS; pair++) {
        add_expert(pair, activate, weights[pair], merged[pair / TOP_K]);
        add_expert(pair, activate, 1, unmerged[pair]);
    }
    assert_outputs(post(path, D_MODEL, true, NULL), "[23,8]", (double *)merged);
    assert_outputs(post(path, D_MODEL, false, NULL), "[23,3,8]", (double *)unmerged);
}

static void runs_the_routed_experts_alone(void **state)
{
    (void)state;
    check_activation(CALL, swiglu);
}

static void the_query_replaces_the_activation(void **state)
{
    (void)state;
    check_activation(CALL "?activation=swiglu", swiglu);
    check_activation(CALL "?activation=reglu", reglu);
    check_activation(CALL "?activation=swiglu&beta=1.702&limit=3&up_offset=1", clamped_swiglu);
}

static void a_projection_is_one_matrix_without_its_bias(void **state)
{
    (void)state;
    for (size_t p = 0; p < PROJECTIONS; p++) {
        double expected[PAIRS * D_HIDDEN];
        char path[64], shape[32];
        for (size_t pair = 0; pair < PAIRS; pair++)
            project(p, pair, expected + pair * rows[p]);
        snprintf(path, sizeof path, CALL "?projection=%s", names[p]);
        snprintf(shape, sizeof shape, "[23,3,%zu]", rows[p]);
        assert_outputs(post(path, cols[p], false, NULL), shape, expected);
    }
}

static void a_projection_may_repeat_an_expert(void **state)
{
    int32_t usual[PAIRS];

    memcpy(usual, experts, sizeof experts);
    memset(experts, 0, sizeof experts);
    a_projection_is_one_matrix_without_its_bias(state);
    memcpy(experts, usual, sizeof experts);
}

static void every_format_gives_the_same_bits(void **state)
{
    static const float token[D_MODEL] = {1, 2, 3, 4, 5, 6, 7, 8};
    static const int64_t chosen[] = {4, 1};
    const struct piece pieces[] = {{"tokens", "F32", "[8]", token, sizeof token},
                                   {"experts", "I64", "[2]", chosen, sizeof chosen}};
    struct answer binary = post_body(moed, CALL, safetensors_body(pieces, 2), NULL);
    struct piece outputs = answer_piece(&binary, "outputs");
    json_t *text = answer_json(daemon_post(moed, CALL, "{" ONE_TOKEN ", \"experts\": [4, 1]}"));
    struct body saved = npy_body("<f4", false, "(2, 8)", outputs.data, outputs.size);
    float y[2 * D_MODEL];

    (void)state;
    assert_string_equal(outputs.shape, "[2,8]");
    assert_ptr_equal(flatten(json_object_get(text, "outputs"), y), y + COUNT_OF(y));
    assert_memory_equal(y, outputs.data, sizeof y);
    assert_same(post_body(moed, CALL, safetensors_body(pieces, 2), "Accept: application/x-npy"),
                (struct answer){.body = saved.bytes, .size = saved.size});
    assert_error(post_body(moed, CALL, tokens_as_npy(token, 1, D_MODEL), NULL), 400,
                 "send JSON or safetensors");
    assert_answer(daemon_post(moed, CALL, "{\"tokens\": [], \"experts\": []}"), 200,
                  "{\"outputs\":[]}");
    free(saved.bytes);
    json_decref(text);
    answer_free(binary);
}

static void a_refusal_names_its_cause(void **state)
{
    static const char *const cases[][3] = {
        {"", "", "experts is missing"},
        {"", ", \"weights\": [1]", "experts is missing"},
        {"", ", \"experts\": [5]", "has experts 0 to 4"},
        {"", ", \"experts\": [1, 1]", "repeats expert 1"},
        {"", ", \"experts\": [1], \"top_k\": 1", "takes no top_k"},
        {"", ", \"experts\": [1], \"weights\": [1, 2]", "but weights has [2]"},
        {"?activation=relu", "", "gated experts of layer 0 take one of: swiglu geglu"},
        {"?beta=2", "", "?beta needs ?activation"},
        {"?activation=swiglu&beta=nan", "", "?beta takes a finite number"},
        {"?activation=swiglu&limit=-1", "", "?limit must be positive"},
        {"?projection=left", "", "takes gate, up or down"},
        {"?projection=up&activation=swiglu", "", "takes no ?activation"},
        {"?projection=up", ", \"experts\": [1], \"weights\": [1]", "takes no weights"},
        {"?projection=down", ", \"experts\": [1]", "tokens has 8 values; layer 0 takes 40"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char path[128], body[128];
        snprintf(path, sizeof path, CALL "%s", cases[i][0]);
        snprintf(body, sizeof body, "{" ONE_TOKEN "%s}", cases[i][1]);
        assert_error(daemon_post(moed, path, body), 400, cases[i][2]);
    }
    assert_error(daemon_post(moed, CALL,
                             "{\"tokens\": [[[[[[[[1, 2, 3, 4, 5, 6, 7, 8]]]]]]]], "
                             "\"experts\": [[1]]}"),
                 400, "at most 7 dimensions");
    assert_error(
        daemon_post(moed, CALL,
                    "{\"tokens\": [[1, 2, 3, 4, 5, 6, 7, 8], [1e30, 1e30, 0, 0, 0, 0, 0, 0]],"
                    "\"experts\": [[0, 1], [2, 3]]}"),
        422, "tokens[1] overflows");
    assert_error(post(CALL, D_MODEL, true, "If-Match: \"0\""), 412, "ETag");
}

static void ungated_experts_have_no_gate(void **state)
{
    struct daemon *relu = daemon_start(LIST("tests/fixtures/custom-relu"));

    (void)state;
    assert_error(daemon_post(relu, CALL "?projection=gate", "{}"), 400, "no gate matrix");
    assert_error(daemon_post(relu, CALL "?activation=swiglu", "{}"), 400, "one of: swish gelu");
    assert_answer(daemon_get(relu, "/v1/layers/0"), 200,
                  "\"gate\":{\"matrix\":null,\"bias\":null,\"scale\":null}");
    daemon_stop(relu);
}

/* The fixture's layers differ in width and in having a gate. Its results are numpy's, under ReLU.
 */
static void an_unknown_architecture_serves_only_its_experts(void **state)
{
    static const char *const shapes[] = {[1] = "[5,2,32]", "[5,2,32]", "[5,2,12]", "[5,2,3]"};
    struct daemon *newcomer = daemon_start(LIST(NEWCOMER "/model.gguf"));
    struct error err;
    char *file;
    size_t size;

    (void)state;
    assert_ok(file_read(NEWCOMER "/experts.safetensors", 1 << 20, &file, &size, &err));
    for (unsigned layer = 1; layer < COUNT_OF(shapes); layer++) {
        static const char *const keys[] = {"tokens", "experts", "outputs"};
        struct piece pieces[COUNT_OF(keys)];
        double expected[5 * 2 * 32] = {0};
        char text[64];
        for (size_t i = 0; i < COUNT_OF(keys); i++) {
            snprintf(text, sizeof text, "%u.%s", layer, keys[i]);
            pieces[i] = piece_of(file, size, text);
            pieces[i].name = keys[i];
        }
        for (size_t i = 0; i < pieces[2].size / sizeof(float); i++)
            expected[i] = ((const float *)pieces[2].data)[i];
        snprintf(text, sizeof text, "/v1/layers/%u/experts?activation=%s", layer,
                 layer == 3 ? "relu" : "reglu");
        assert_outputs(post_body(newcomer, text, safetensors_body(pieces, 2), NULL), shapes[layer],
                       expected);
    }

    const char *body = "{\"tokens\": [1, 2, 3], \"experts\": [1]}";
    assert_answer(daemon_post(newcomer, "/v1/layers/4/experts?projection=up", body), 200,
                  "outputs");
    assert_error(daemon_post(newcomer, "/v1/layers/4/experts", body), 400, "needs ?activation");
    assert_error(daemon_post(newcomer, "/v1/layers/4/forward", body), 400, "newcomer");
    assert_error(daemon_post(newcomer, "/v1/layers/4/route", body), 400, "serves only");
    assert_error(daemon_post(newcomer, "/v2/models/layer-4/infer", body), 400, "serves only");
    assert_answer(daemon_get(newcomer, "/v1/layers/4"), 200, "\"d_model\":3,");
    assert_answer(daemon_get(newcomer, "/v1/layers/4"), 200, "\"experts_only\":\"");
    assert_ends(load_spawn(LIST(newcomer->url)), 2, "has no /forward to test");
    free(file);
    daemon_stop(newcomer);
}

/* Posts that many tokens of zeros to the demo model, each to all of its 8 experts. */
static struct answer post_zeros(struct daemon *demo, size_t tokens, bool with_weights)
{
    float *zeros = calloc(tokens * 8, sizeof *zeros);
    int32_t *all = calloc(tokens * 8, sizeof *all);
    struct piece pieces[] = {floats("tokens", zeros, tokens, 8),
                             floats("experts", zeros, tokens, 8),
                             floats("weights", zeros, tokens, 8)};

    for (size_t i = 0; i < tokens * 8; i++)
        all[i] = (int32_t)(i % 8);
    pieces[1].data = all;
    pieces[1].dtype[0] = 'I';
    struct body body = safetensors_body(pieces, with_weights ? 3 : 2);
    free(zeros);
    free(all);
    return post_body(demo, CALL, body, "Accept: application/json");
}

static void the_stated_limit_on_unmerged_outputs_holds(void **state)
{
    struct daemon *demo = daemon_start(LIST("--max-buffer-mb", "4"));
    json_t *layer = answer_json(daemon_get(demo, "/v1/layers/0"));
    size_t tokens = (size_t)json_integer_value(json_object_get(layer, "max_unmerged_pairs")) / 8;

    (void)state;
    assert_in_range(tokens, 100, 10000);
    assert_answer(post_zeros(demo, tokens, false), 200, "outputs");
    assert_error(post_zeros(demo, tokens + 1, false), 413, "the limit without weights");
    assert_answer(post_zeros(demo, tokens + 1, true), 200, "outputs");
    json_decref(layer);
    daemon_stop(demo);
}

static void read_counts(float counts[EXPERTS])
{
    json_t *stats = answer_json(daemon_get(moed, "/v1/stats"));

    flatten(json_object_get(json_array_get(json_object_get(stats, "layers"), 0), "expert_tokens"),
            counts);
    json_decref(stats);
}

static void it_counts_in_the_stats(void **state)
{
    float expected[EXPERTS], counts[EXPERTS];

    (void)state;
    read_counts(expected);
    assert_answer(post(CALL, D_MODEL, true, NULL), 200, "");
    assert_answer(post(CALL "?projection=up", D_MODEL, false, NULL), 200, "");
    for (size_t pair = 0; pair < PAIRS; pair++)
        expected[experts[pair]] += 2;
    read_counts(counts);
    assert_memory_equal(counts, expected, sizeof counts);
}

/* FNV-1a over the first 256 bytes, or all if fewer, of each routed expert's tensor. */
static void assert_fingerprint(const char *found, const float *tensors, size_t values)
{
    uint64_t hash = 0xcbf29ce484222325;
    char expected[17];

    for (size_t e = 0; e < EXPERTS; e++)
        for (size_t i = 0; i < min_size(256, values * sizeof *tensors); i++)
            hash = (hash ^ ((const uint8_t *)(tensors + e * values))[i]) * 0x100000001b3;
    snprintf(expected, sizeof expected, "%016" PRIx64, hash);
    assert_string_equal(found, expected);
}

static void the_layer_describes_what_a_client_needs(void **state)
{
    json_t *layer = answer_json(daemon_get(moed, "/v1/layers/0"));
    int d_model, gated, tokens, bytes, pairs;

    (void)state;
    assert_false(json_unpack(layer, "{si sb sn si si si}", "d_model", &d_model, "gated", &gated,
                             "experts_only", "max_request_tokens", &tokens, "max_body_bytes",
                             &bytes, "max_unmerged_pairs", &pairs));
    assert_true(d_model == D_MODEL && gated && tokens == 100 && bytes >= 4 << 20 && pairs == 200);
    for (size_t p = 0; p < PROJECTIONS; p++) {
        const char *matrix, *bias;
        assert_false(json_unpack(layer, "{s{s{ss ss sn}}}", "projections", names[p], "matrix",
                                 &matrix, "bias", &bias, "scale"));
        assert_fingerprint(matrix, matrices[p], MATRIX_VALUES);
        assert_fingerprint(bias, biases[p], rows[p]);
    }
    json_decref(layer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(runs_the_routed_experts_alone),
        cmocka_unit_test(the_query_replaces_the_activation),
        cmocka_unit_test(a_projection_is_one_matrix_without_its_bias),
        cmocka_unit_test(a_projection_may_repeat_an_expert),
        cmocka_unit_test(every_format_gives_the_same_bits),
        cmocka_unit_test(a_refusal_names_its_cause),
        cmocka_unit_test(ungated_experts_have_no_gate),
        cmocka_unit_test(an_unknown_architecture_serves_only_its_experts),
        cmocka_unit_test(the_stated_limit_on_unmerged_outputs_holds),
        cmocka_unit_test(it_counts_in_the_stats),
        cmocka_unit_test(the_layer_describes_what_a_client_needs),
    };
    return cmocka_run_group_tests(tests, start, stop);
}
