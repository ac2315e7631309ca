/* `moed inspect`, against published figures. */
#include <fcntl.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "experts/kernels/isa.h"
#include "tests/support/daemon.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

/* The result lasts until the next call. */
static const char *inspect(const char *model, const char *options)
{
    static char output[1 << 16];
    char command[512];

    snprintf(command, sizeof command, "\"$MOED\" inspect '%s' %s", model, options);
    FILE *pipe = popen(command, "r"); // NOLINT(cert-env33-c): the command is the test's own
    assert_non_null(pipe);
    output[fread(output, 1, sizeof output - 1, pipe)] = '\0';
    assert_int_equal(pclose(pipe), 0);
    return output;
}

static const char *inspect_description(const char *json)
{
    scratch_write("config.json", json, strlen(json));
    return inspect(scratch_path("config.json"), "--random-weights");
}

static void expect(const char *output, const char *text)
{
    if (!strstr(output, text))
        fail_msg("\"%s\" is not in:\n%s", text, output);
}

static void gated_blocks_match_the_plain_one_in_size(void **state)
{
    (void)state;
    const char *output = inspect_description("{\"d_model\": 512, \"activation\": \"swiglu\"}");
    expect(output, "1,365 wide, swiglu");
    expect(output, "2,096,640 in total");
    output = inspect_description("{\"d_model\": 512, \"activation\": \"relu\"}");
    expect(output, "2,048 wide, relu");
    expect(output, "2,097,152 in total");
    expect(inspect_description("{\"d_model\": 4096, \"multiple_of\": 256}"), "11,008 wide");
}

static void the_text_gives_the_routing_rule(void **state)
{
    const char *output = inspect("preset:deepseek-v3", "");

    (void)state;
    expect(output, "deepseek_v3");
    expect(output, "3 (of 3-60)");
    expect(output, "top 8 by sigmoid plus a selection bias, in the best 4 of 8 groups, "
                   "renormalized, times 2.5");
    expect(inspect("tests/fixtures/gguf-q5_1+q6_k/model.gguf", ""), "q5_1+q6_k");
    expect(inspect_description("{\"d_model\": 8, \"experts\": 4, \"normalize\": null}"),
           "softmax, renormalized");
}

static void the_json_gives_mixtrals_size(void **state)
{
    const json_int_t expert = 3LL * 4096 * 14336, router = 8LL * 4096, layers = 32;
    json_t *report = json_loads(inspect("preset:mixtral-8x7b", "--layers all --json"), 0, NULL);
    json_int_t total, active, stored, f32, q8, q4;

    (void)state;
    assert_int_equal(json_unpack(report, "{s:{s:I, s:I}, s:{s:I, s:I, s:I, s:I}}", "parameters",
                                 "total", &total, "active", &active, "weight_bytes", "stored",
                                 &stored, "f32", &f32, "q8", &q8, "q4", &q4),
                     0);
    assert_int_equal(json_array_size(json_object_get(report, "layers")), layers);
    assert_int_equal(total, layers * (8 * expert + router));
    assert_int_equal(active, layers * (2 * expert + router));
    assert_in_range(stored, total * 1.5, total * 2.01); /* bf16 packs into 12 bits at best */
    assert_in_range(f32, total * 4, total * 4.01);
    assert_in_range(q8, total, total * 1.1);
    assert_in_range(q4, total / 2, total * 0.6);
    json_decref(report);
}

static json_int_t memory_beyond_weights(const char *weights)
{
    json_t *report = json_loads(inspect("preset:mixtral-8x7b", "--layers all --json"), 0, NULL);
    json_int_t needed, held;

    assert_int_equal(json_unpack(report, "{s:{s:I}, s:{s:I}}", "needed_bytes", weights, &needed,
                                 "weight_bytes", weights, &held),
                     0);
    json_decref(report);
    return needed - held;
}

static void packed_bf16_is_given_room_to_spill(void **state)
{
    const json_int_t packed = 32LL * 8 * 3 * 4096 * 14336 * 12 / 8;
    const struct isa *isa;
    struct error err;
    json_int_t room = memory_beyond_weights("bf16") - memory_beyond_weights("bf16-plain");

    (void)state;
    assert_int_equal(isa_choose("auto", &isa, &err), OK);
    if (isa_packs_bf16(isa))
        assert_in_range(room, packed / 100, packed / 90);
    else
        assert_int_equal(room, 0);
}

static void what_an_experts_only_file_does_not_say_is_unknown(void **state)
{
    const char *output = inspect("tests/fixtures/experts-only-varied", "");

    (void)state;
    expect(output, "3 in a layer, 18 wide, on tokens of 12, not gated, with biases in layers 3");
    expect(output, "routing      unknown: moed does not know the architecture \"newcomer\"");
    output = inspect("tests/fixtures/experts-only-quantized", "--json");
    expect(output, "\"top_k\": null");
    expect(output, "\"activation\": null");
    expect(output, "\"routing\": null");
    expect(output, "\"active\": null");
}

static void a_report_that_cannot_be_written_is_a_failure(void **state)
{
    int full = open("/dev/full", O_WRONLY | O_CLOEXEC);
    struct daemon *moed = daemon_spawn_into(full, LIST("inspect", "preset:demo"));

    (void)state;
    assert_int_equal(daemon_wait(moed), 1);
    daemon_stop(moed);
    close(full);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gated_blocks_match_the_plain_one_in_size),
        cmocka_unit_test(a_report_that_cannot_be_written_is_a_failure),
        cmocka_unit_test(the_text_gives_the_routing_rule),
        cmocka_unit_test(the_json_gives_mixtrals_size),
        cmocka_unit_test(packed_bf16_is_given_room_to_spill),
        cmocka_unit_test(what_an_experts_only_file_does_not_say_is_unknown),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
