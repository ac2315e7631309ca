/* What loading notices about the stored bytes: pieces that a download lacks, and any change. */
#include <stdio.h>
#include <stdlib.h>

#include "experts/load/model.h"
#include "tests/support/scratch.h"
#include "tests/support/synthetic.h"
#include "tests/support/test.h"

enum { GATE, UP, DOWN, PROJECTIONS };

/* The file holds, in bf16: a header, an embedding, the router, each expert's three matrices, and
 * another embedding. moed reads neither embedding. */
enum {
    MIB = 1 << 20,
    EXPERTS = 2,
    D_MODEL = 512,
    D_HIDDEN = 2048,
    ROW = 2 * D_MODEL,
    DOWN_ROW = 2 * D_HIDDEN,
    MATRIX = ROW * D_HIDDEN,
    DATA = 2008,
    ROUTER = DATA + MIB / 4,
    FIRST_MATRIX = ROUTER + EXPERTS * ROW,
    END_OF_WEIGHTS = FIRST_MATRIX + EXPERTS * PROJECTIONS * MATRIX,
    FILE_BYTES = END_OF_WEIGHTS + MIB / 4,
};

static uint8_t whole[FILE_BYTES], damaged[FILE_BYTES];
static struct error err;

static size_t matrix_at(size_t expert, size_t projection)
{
    return FIRST_MATRIX + (expert * PROJECTIONS + projection) * MATRIX;
}

static void list_tensor(FILE *header, const char *name, size_t at, size_t rows, size_t cols)
{
    fprintf(header, "%c\"%s\":{\"dtype\":\"BF16\",\"shape\":[%zu,%zu],\"data_offsets\":[%zu,%zu]}",
            at == DATA ? '{' : ',', name, rows, cols, at - DATA, at - DATA + 2 * rows * cols);
}

static int make_file(void **state)
{
    static const char *const names[PROJECTIONS] = {"gate", "up", "down"};
    FILE *header = fmemopen(whole + 8, DATA - 8, "w");
    char name[64];

    memcpy(whole, &(uint64_t){DATA - 8}, 8);
    list_tensor(header, "embedding", DATA, MIB / 4 / ROW, D_MODEL);
    list_tensor(header, "layers.0.mlp.gate.weight", ROUTER, EXPERTS, D_MODEL);
    for (size_t i = 0; i < (size_t)EXPERTS * PROJECTIONS; i++) {
        bool down = i % PROJECTIONS == DOWN;
        sprintf(name, "layers.0.mlp.experts.%zu.%s_proj.weight", i / PROJECTIONS,
                names[i % PROJECTIONS]);
        list_tensor(header, name, matrix_at(0, i), down ? D_MODEL : D_HIDDEN,
                    down ? D_HIDDEN : D_MODEL);
    }
    list_tensor(header, "head", END_OF_WEIGHTS, MIB / 4 / ROW, D_MODEL);
    fprintf(header, "%-*s", (int)(DATA - 8 - ftell(header)), "}");
    fclose(header);
    whole[DATA - 1] = ' ';
    for (size_t at = DATA; at < FILE_BYTES; at += 2)
        memcpy(whole + at, &(uint16_t){0x3c00 | (lrand48() & 0x81ff)}, 2);
    memcpy(damaged, whole, FILE_BYTES);
    return scratch_create(state);
}

/* Loads the damaged copy, and then mends it. Returns the ETag, or 0 if the model is refused. */
static uint64_t load_with(const char *settings, enum moed_weights weights, unsigned threads)
{
    char config[256];
    struct checkpoint *checkpoint;
    struct model *model;

    sprintf(config, "{\"d_model\": %d, \"d_hidden\": %d, \"experts\": %d%s}", D_MODEL, D_HIDDEN,
            EXPERTS, settings);
    scratch_write("config.json", config, strlen(config));
    scratch_write("model.safetensors", damaged, FILE_BYTES);
    memcpy(damaged, whole, FILE_BYTES);
    assert_ok(checkpoint_open(&(struct checkpoint_options){.model = scratch_path("")}, &checkpoint,
                              &err));
    assert_ok(model_plan(checkpoint, weights, isa_available(0), &model, &err));
    bool loaded = model_load(model, threads, NULL, NULL, &err) == OK;
    uint64_t etag = loaded ? strtoull(model->layers[0].etag, NULL, 16) : 0;
    model_destroy(model);
    checkpoint_close(checkpoint);
    return etag;
}

static uint64_t load(void)
{
    return load_with("", MOED_WEIGHTS_STORED, 2);
}

static void clear(size_t at, size_t bytes)
{
    memset(damaged + at, 0, bytes);
}

static void assert_gap(size_t at, size_t bytes)
{
    clear(at, bytes);
    if (load() != 0)
        fail_msg("%zu zeros from byte %zu were served", bytes, at);
    assert_non_null(strstr(err.message, "model.safetensors: bytes "));
    assert_non_null(strstr(err.message, "hf cache verify"));
}

static void a_gap_is_refused_wherever_it_lies(UNUSED void **state)
{
    for (size_t i = 0; i < 16; i++)
        assert_gap(ROUTER + random_below(END_OF_WEIGHTS - ROUTER - MIB), MIB);
    assert_gap(3 * MIB, MIB);
    assert_gap(matrix_at(0, UP) + 100, 64 << 10);
    assert_gap(matrix_at(0, UP) + 7 * ROW, MIB);                   /* whole rows */
    assert_gap(matrix_at(1, UP) - MIB / 2, MIB);                   /* of two matrices */
    assert_gap(matrix_at(1, DOWN) + MIB, MIB);                     /* up to a matrix's end */
    assert_gap(END_OF_WEIGHTS - 100, MIB / 8);                     /* few of them weights */
    assert_gap(ROUTER - 9000, END_OF_WEIGHTS - ROUTER + 2 * 9000); /* both ends unread */
    assert_gap(DATA, FILE_BYTES - DATA);                           /* only a header */
    assert_gap(matrix_at(1, GATE) + 300, FILE_BYTES - matrix_at(1, GATE) - 300); /* cut short */
}

static void clear_hidden_units(size_t expert, size_t first, size_t count)
{
    clear(matrix_at(expert, GATE) + first * ROW, count * ROW);
    clear(matrix_at(expert, UP) + first * ROW, count * ROW);
    for (size_t row = 0; row < D_MODEL; row++)
        clear(matrix_at(expert, DOWN) + row * DOWN_ROW + 2 * first, 2 * count);
}

static void dead_and_pruned_experts_load(UNUSED void **state)
{
    for (size_t expert = 0; expert < EXPERTS; expert++) {
        clear(matrix_at(expert, GATE), (size_t)PROJECTIONS * MATRIX);
        assert_true(load());
        clear(matrix_at(expert, DOWN), MATRIX);
        assert_true(load());
    }
    for (size_t first = 0; first <= D_HIDDEN / 4; first += D_HIDDEN / 8) {
        clear_hidden_units(0, first, D_HIDDEN / 4 * 3);
        assert_true(load());
        clear_hidden_units(0, first, D_HIDDEN / 4 * 3);
        clear(matrix_at(1, GATE), (size_t)PROJECTIONS * MATRIX);
        assert_true(load());
    }

    /* Nine weights in ten are pruned, on both sides of a dead matrix. */
    for (size_t at = FIRST_MATRIX; at < END_OF_WEIGHTS; at += 2)
        clear(at, random_below(10) ? 2 : 0);
    clear(matrix_at(0, DOWN), MATRIX);
    assert_true(load());
}

static void the_etag_stands_for_all_but_the_format_in_memory(UNUSED void **state)
{
    const uint64_t etag = load();

    assert_true(etag);
    for (enum moed_weights weights = 0; weights < MOED_WEIGHTS_COUNT; weights++)
        assert_int_equal(load_with("", weights, 1 + 3 * weights), etag);
    damaged[DATA] ^= 1;
    assert_int_equal(load(), etag);

    for (size_t i = 0; i < 8; i++) {
        damaged[ROUTER + (i ? random_below(END_OF_WEIGHTS - ROUTER) / 2 * 2 : 0)] ^= 1;
        assert_not_in_set(load(), ((uintmax_t[]){0, etag}), 2);
    }
    memcpy(damaged + matrix_at(0, UP), whole + matrix_at(0, UP) + ROW, ROW); /* two rows swapped */
    memcpy(damaged + matrix_at(0, UP) + ROW, whole + matrix_at(0, UP), ROW);
    assert_not_in_set(load(), ((uintmax_t[]){0, etag}), 2);

    const char *others[] = {
        ", \"top_k\": 1",           ", \"normalize\": false",      ", \"scale\": 2",
        ", \"score\": \"sigmoid\"", ", \"activation\": \"geglu\"", ", \"beta\": 2"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_not_in_set(load_with(others[i], MOED_WEIGHTS_STORED, 2), ((uintmax_t[]){0, etag}),
                          2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gap_is_refused_wherever_it_lies),
        cmocka_unit_test(dead_and_pruned_experts_load),
        cmocka_unit_test(the_etag_stands_for_all_but_the_format_in_memory),
    };
    return cmocka_run_group_tests(tests, make_file, scratch_remove);
}
