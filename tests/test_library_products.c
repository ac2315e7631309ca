/* Tests moed_pack, moed_multiply and moed_fingerprint. */
#include <math.h>

#include "experts/kernels/isa.h"
#include "tests/support/calls.h"

static void every_type_multiplies_like_float64(UNUSED void **state)
{
    const struct {
        size_t count, rows, cols, gap, tokens;
        unsigned top_k;
    } cases[] = {
        {1, 1, 1, 0, 300, 0},   /* the smallest matrix, and more tokens than a batch holds */
        {1, 1100, 45, 0, 1, 1}, /* one token, and several tasks of rows */
        {5, 33, 1100, 0, 9, 3}, /* long rows */
        {3, 70, 100, 6, 20, 7}, /* gaps that misalign the data, and more choices than matrices */
    };

    for (const struct block_type *type = block_types; type->name; type++) {
        for (size_t c = 0; c < COUNT_OF(cases); c++) {
            struct random_tensor tensor =
                random_tensor_create(type->name, cases[c].count, cases[c].rows,
                                     round_up(cases[c].cols, type->values), cases[c].gap);
            for (size_t i = 0; isa_available(i); i++) {
                struct moed_matrices *m =
                    pack_tensor(&tensor.tensor, isa_name(isa_available(i)), NULL);
                struct moed_workspace *workspace = create_workspace(NULL, 2, 200);
                check_product(workspace, &tensor, m, cases[c].tokens, cases[c].top_k);
                moed_workspace_destroy(workspace);
                moed_matrices_destroy(m);
            }
            random_tensor_destroy(&tensor);
        }
    }
}

/* The caller's memory is full of junk and ends at a page that faults. */
static void packing_keeps_to_the_given_memory_and_lets_the_tensor_go(UNUSED void **state)
{
    struct moed_workspace *workspace = create_workspace(NULL, 0, 0);

    for (const struct block_type *type = block_types; type->name; type++) {
        for (size_t i = 0; isa_available(i); i++) {
            const char *isa = isa_name(isa_available(i));
            const size_t cols = round_up(77, type->values);
            struct random_tensor tensor = random_tensor_create(type->name, 3, 45, cols, 0);
            struct moed_tensor shape = {.type = type->name, .count = 3, .rows = 45, .cols = cols};
            const size_t bytes = round_up(moed_packed_bytes(&shape, isa), 64);
            float *memory = memset(guarded_alloc(bytes / sizeof(float)), 0xff, bytes);
            struct moed_matrices *matrices = pack_tensor(&tensor.tensor, isa, memory);

            assert_non_null(memchr(memory, 0, bytes)); /* the padding rows, at least */
            memset((void *)tensor.tensor.data, 0xff, cols / type->values * type->bytes * 3 * 45);
            check_product(workspace, &tensor, matrices, 8, 2);
            moed_matrices_destroy(matrices);
            guarded_free(memory, bytes / sizeof(float));
            random_tensor_destroy(&tensor);
        }
    }
    moed_workspace_destroy(workspace);
}

static void zeros_are_weights_like_any_other(UNUSED void **state)
{
    struct random_tensor tensor = random_tensor_create("F32", 3, 256, 512, 0);
    struct moed_workspace *workspace = create_workspace(NULL, 2, 0);
    const size_t values = tensor.tensor.rows * tensor.tensor.cols;
    struct moed_matrices *matrices = NULL;

    memset((float *)tensor.tensor.data + values, 0, values * sizeof(float));
    memset(tensor.values + values, 0, values * sizeof(double));
    tensor.tensor.type = "f32";
    assert_works(moed_pack(&tensor.tensor, NULL, &matrices, error));
    check_product(workspace, &tensor, matrices, 6, 2);
    moed_matrices_destroy(matrices);
    moed_workspace_destroy(workspace);
    random_tensor_destroy(&tensor);
}

/* The hash of "foobar" is one of FNV-1a's published test vectors. */
static void a_fingerprint_hashes_the_start_of_each_matrix(UNUSED void **state)
{
    struct moed_tensor three = {NULL, "F16", 3, 1, 1, "fo..ob..ar", .stride = 4};
    uint8_t bytes[2][400] = {0};
    struct moed_tensor two = {NULL, "F32", 2, 10, 10, .data = bytes};
    const uint64_t before = moed_fingerprint(&two);

    assert_int_equal(moed_fingerprint(&three), 0x85944171f73967e8);
    bytes[1][256] = 1;
    assert_int_equal(moed_fingerprint(&two), before);
    bytes[1][255] = 1;
    assert_int_not_equal(moed_fingerprint(&two), before);
    two.data = NULL;
    assert_int_equal(moed_fingerprint(&two), 0);
}

static void bad_tensors_are_refused(UNUSED void **state)
{
    static _Alignas(64) float data[2048] = {[1024] = NAN};
    const struct {
        struct moed_tensor tensor;
        int status;
        const char *text;
    } cases[] = {
        {{"w", "I64", 1, 1, 1, data, 0}, MOED_ERR_INVALID, "w is stored as I64"},
        {{"w", NULL, 1, 1, 1, data, 0}, MOED_ERR_INVALID, "no type"},
        {{"w", "Q8_0", 1, 1, 33, data, 0}, MOED_ERR_INVALID, "blocks of 32"},
        {{"w", "F32", 0, 1, 1, data, 0}, MOED_ERR_TOO_LARGE, "[0, 1, 1]"},
        {{"w", "F32", MOED_MAX_EXPERTS + 1, 1, 1, data, 0}, MOED_ERR_TOO_LARGE, "[4097, 1, 1]"},
        {{"w", "F32", 1, MOED_MAX_WIDTH + 1, 1, data, 0}, MOED_ERR_TOO_LARGE, "[1, 1048577, 1]"},
        {{"w", "F32", 1, 1, SIZE_MAX, data, 0}, MOED_ERR_TOO_LARGE, "shape"},
    };
    struct moed_tensor tensor = {"w", "F32", 1, 2, 2, data + 1024, 0};
    struct moed_matrices *m = NULL;

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_refused(moed_pack(&cases[i].tensor, NULL, &m, error), cases[i].status,
                       cases[i].text);
        assert_null(m);
        assert_int_equal(moed_packed_bytes(&cases[i].tensor, NULL), 0);
        assert_int_equal(moed_fingerprint(&cases[i].tensor), 0);
    }
    assert_refused(moed_pack(&tensor, NULL, &m, error), MOED_ERR_INVALID, "tensor w");
    assert_refused(moed_pack(&tensor, &(struct moed_packing){.memory = data + 1}, &m, error),
                   MOED_ERR_USAGE, "aligned to 64");
    assert_refused(moed_pack(&tensor, &(struct moed_packing){.isa = "mmx"}, &m, error),
                   MOED_ERR_USAGE, "mmx");
    assert_int_equal(moed_packed_bytes(&tensor, "mmx"), 0);
    tensor.data = NULL;
    assert_refused(moed_pack(&tensor, NULL, &m, error), MOED_ERR_USAGE, "data");
    assert_null(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_multiplies_like_float64),
        cmocka_unit_test(packing_keeps_to_the_given_memory_and_lets_the_tensor_go),
        cmocka_unit_test(zeros_are_weights_like_any_other),
        cmocka_unit_test(a_fingerprint_hashes_the_start_of_each_matrix),
        cmocka_unit_test(bad_tensors_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
