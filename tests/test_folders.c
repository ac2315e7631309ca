/* Folders as trainers, converters and downloads leave them. Each is made from a fixture whose
 * results test_fixtures.c checks, and must give that fixture's weights or say what is wrong. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "experts/checkpoint/checkpoint.h"
#include "tests/support/daemon.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

#define CONFIG          "config.json"
#define WEIGHTS         "model.safetensors"
#define INDEX           "model.safetensors.index.json"
#define SHARD(n)        "model-0000" #n "-of-00003.safetensors"
#define GGUF            "model.gguf"
#define PART(n)         "model-0000" #n "-of-00003.gguf"
#define ADAPTER_CONFIG  "adapter_config.json"
#define ADAPTER_WEIGHTS "adapter_model.safetensors"

#define PHRASES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Bytes that grow as they are written to. Close out before using them, and then free them. */
struct memory_stream {
    FILE *out;
    char *bytes;
    size_t size;
};

static void stream_open(struct memory_stream *b)
{
    b->out = open_memstream(&b->bytes, &b->size);
    assert_non_null(b->out);
}

static void stream_save(struct memory_stream *b, const char *file)
{
    assert_int_equal(fclose(b->out), 0);
    scratch_write(file, b->bytes, b->size);
    free(b->bytes);
}

static void put_number(FILE *out, uint64_t number, size_t bytes)
{
    fwrite(&number, bytes, 1, out);
}

static void write_text(const char *file, const char *text)
{
    scratch_write(file, text, strlen(text));
}

static void move(const char *file, const char *to)
{
    char from[PATH_MAX];

    snprintf(from, sizeof from, "%s", scratch_path(file));
    assert_int_equal(rename(from, scratch_path(to)), 0);
}

static void delete_file(const char *file)
{
    assert_int_equal(remove(scratch_path(file)), 0);
}

static void start_from(const char *fixture)
{
    assert_int_equal(scratch_remove(NULL), 0);
    assert_int_equal(scratch_create(NULL), 0);
    scratch_copy_fixture(fixture);
}

/* Opening -------------------------------------------------------------------------------------- */

static struct checkpoint *open_layers(const char *model, const char *layers)
{
    struct checkpoint *c = NULL;
    struct error err;

    assert_ok(checkpoint_open(&(struct checkpoint_options){model, layers, false}, &c, &err));
    return c;
}

static void expect_refusal(const char *model, const char *const *phrases)
{
    struct checkpoint_options options = {.model = scratch_path(model)};
    struct checkpoint *c = NULL;
    struct error err;

    assert_int_not_equal(checkpoint_open(&options, &c, &err), OK);
    for (; *phrases; phrases++)
        if (!strstr(err.message, *phrases))
            fail_msg("\"%s\" is not in: %s", *phrases, err.message);
}

/* Writes a matrix's cells as the file has them, but always row by row. */
static void put_matrix(FILE *out, const struct stored *m)
{
    const struct view *v = &m->values;
    const struct storage_type *type = &storage_types[v->type];
    size_t stride = v->cell_stride ? v->cell_stride : type->block_bytes;
    char cell[256];

    for (size_t row = 0; row < m->rows; row++) {
        for (size_t i = 0; i < m->cols / type->block_values; i++) {
            off_t at = (off_t)(v->offset + row * v->row_stride + i * stride);
            assert_int_equal(pread(v->fd, cell, type->block_bytes, at), type->block_bytes);
            fwrite(cell, type->block_bytes, 1, out);
        }
    }
}

static void put_projection(FILE *out, const struct stored_projection *p)
{
    put_matrix(out, &p->matrix);
    put_matrix(out, &p->bias);
}

static void read_weights(const char *model, struct memory_stream *weights)
{
    struct checkpoint *c = open_layers(model, NULL);

    stream_open(weights);
    for (const struct stored_layer *l = c->layers; l < c->layers + c->layer_count; l++) {
        put_projection(weights->out, &l->router);
        for (size_t i = 0; i <= l->rule.experts; i++) {
            const struct stored_expert *e = i < l->rule.experts ? &l->experts[i] : &l->shared;
            put_projection(weights->out, &e->gate);
            put_projection(weights->out, &e->up);
            put_projection(weights->out, &e->down);
        }
    }
    assert_int_equal(fclose(weights->out), 0);
    checkpoint_close(c);
}

/* The scratch folder must give the weights of this path in tests/fixtures. */
static void expect_weights_of(const char *fixture)
{
    struct memory_stream actual, expected;
    char path[PATH_MAX];

    snprintf(path, sizeof path, "tests/fixtures/%s", fixture);
    read_weights(path, &expected);
    read_weights(scratch_path(""), &actual);
    assert_true(expected.size > 0);
    assert_int_equal(actual.size, expected.size);
    assert_memory_equal(actual.bytes, expected.bytes, expected.size);
    free(actual.bytes);
    free(expected.bytes);
}

/* Writing safetensors -------------------------------------------------------------------------- */

/* Replaces every occurrence in an index, or in the header of a safetensors file. */
static void rename_tensors(const char *file, const char *before, const char *after)
{
    size_t size, start = strstr(file, ".json") ? 0 : sizeof(uint64_t), count = 0;
    char *bytes = scratch_read(file, &size);
    uint64_t length = size;
    struct memory_stream b;

    memcpy(&length, bytes, start);
    stream_open(&b);
    put_number(b.out, 0, start);
    const char *at = bytes + start, *end = at + length;
    for (const char *next; (next = memmem(at, (size_t)(end - at), before, strlen(before)));
         count++) {
        fprintf(b.out, "%.*s%s", (int)(next - at), at, after);
        at = next + strlen(before);
    }
    fwrite(at, 1, (size_t)(bytes + size - at), b.out);
    fflush(b.out);
    assert_true(count > 0);
    length += b.size - size;
    memcpy(b.bytes, &length, start);
    stream_save(&b, file);
    free(bytes);
}

struct writer {
    struct memory_stream header, data;
    long written; /* bytes of data that the header accounts for */
};

static void writer_open(struct writer *w)
{
    stream_open(&w->header);
    stream_open(&w->data);
    fputs("{\"__metadata__\": {}", w->header.out);
    w->written = 0;
}

/* Makes a tensor of the data that has been written since the last. */
static void writer_name(struct writer *w, const char *name, const char *dtype, const char *shape)
{
    long end = ftell(w->data.out);

    fprintf(w->header.out,
            ", \"%s\": {\"dtype\": \"%s\", \"shape\": [%s], \"data_offsets\": [%ld, %ld]}", name,
            dtype, shape, w->written, end);
    w->written = end;
}

static void writer_save(struct writer *w, const char *file)
{
    struct memory_stream whole;

    fputs("}", w->header.out);
    assert_int_equal(fclose(w->header.out) | fclose(w->data.out), 0);
    stream_open(&whole);
    put_number(whole.out, w->header.size, 8);
    fwrite(w->header.bytes, 1, w->header.size, whole.out);
    fwrite(w->data.bytes, 1, w->data.size, whole.out);
    stream_save(&whole, file);
    free(w->header.bytes);
    free(w->data.bytes);
}

static void write_one_tensor(const char *file, const char *name)
{
    struct writer w;

    writer_open(&w);
    put_number(w.data.out, 1, 4);
    writer_name(&w, name, "F32", "1");
    writer_save(&w, file);
}

/* Which files ---------------------------------------------------------------------------------- */

static void configure_weights(const char *value)
{
    char text[128];

    snprintf(text, sizeof text, "{\"transformers_weights\": %s,", value);
    scratch_replace(CONFIG, "{", text);
}

static void a_config_may_name_its_weights(UNUSED void **state)
{
    start_from("mixtral");
    assert_int_equal(mkdir(scratch_path("tuned"), 0700), 0);
    move(WEIGHTS, "tuned/last.safetensors");
    configure_weights("\"tuned/last.safetensors\"");
    scratch_copy_file("gguf-q8_0/" GGUF, GGUF);
    expect_weights_of("mixtral");
    scratch_copy_file("mixtral-f32/" WEIGHTS, WEIGHTS);
    expect_weights_of("mixtral");
    delete_file("tuned/last.safetensors");
    expect_refusal("", PHRASES("tuned/last.safetensors", "transformers_weights", "missing"));

    start_from("mixtral-sharded");
    move(INDEX, "tuned.safetensors.index.json");
    scratch_copy_file("mixtral-f32/" WEIGHTS, WEIGHTS);
    configure_weights("\"tuned.safetensors.index.json\"");
    expect_weights_of("mixtral-sharded");

    start_from("mixtral");
    configure_weights("null");
    expect_weights_of("mixtral");
    for (const char *const *bad =
             PHRASES("7", "\"a.bin\"", "\"../a.safetensors\"", "\"/a.safetensors\"");
         *bad; bad++) {
        start_from("mixtral");
        configure_weights(*bad);
        expect_refusal("", PHRASES("transformers_weights must name"));
    }
}

static void a_stale_index_is_told_from_a_missing_file(UNUSED void **state)
{
    start_from("mixtral-sharded");
    rename_tensors(INDEX, "-of-00003", "-of-00004");
    expect_refusal(
        "", PHRASES("index.json: this index is stale", "00001-of-00003", "remove the index"));
    move(SHARD(2), "aside");
    expect_refusal("", PHRASES("-of-00004.safetensors: this weights file is missing"));
    move("aside", SHARD(2));
    delete_file(INDEX);
    expect_weights_of("mixtral-sharded");
}

static void a_link_that_dangles_is_named(UNUSED void **state)
{
    static const struct {
        const char *fixture, *file, *model;
    } cases[] = {
        {"mixtral", CONFIG, ""},        {"mixtral", WEIGHTS, ""},
        {"mixtral-sharded", INDEX, ""}, {"mixtral-sharded", SHARD(2), ""},
        {"gguf-q8_0", GGUF, GGUF},      {"gguf-split", PART(3), ""},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start_from(cases[i].fixture);
        delete_file(cases[i].file);
        assert_int_equal(symlink("../../blobs/4d7a", scratch_path(cases[i].file)), 0);
        expect_refusal(cases[i].model,
                       PHRASES(cases[i].file, "link to ../../blobs/4d7a", "mount the whole cache"));
    }
}

/* Adapters ------------------------------------------------------------------------------------- */

static void add_adapter(const char *fixture, const char *tensor)
{
    start_from(fixture);
    write_text(ADAPTER_CONFIG, "{\"peft_type\": \"LORA\", \"target_modules\": \"all-linear\"}");
    write_one_tensor(ADAPTER_WEIGHTS, tensor);
}

#define PEFT "base_model.model.model."

static void an_adapter_on_the_blocks_is_refused(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {"llama", PEFT "layers.0.mlp.up_proj.lora_A.weight"},
        {"mixtral", PEFT "layers.0.mlp.experts.base_layer.lora_B.weight"},
        {"granitemoeshared", PEFT "layers.0.shared_mlp.input_linear.ia3_l"},
        {"qwen3_5_moe", PEFT "language_model.layers.0.mlp.shared_expert_gate.lora_A.weight"},
        {"t5", "base_model.model.decoder.block.0.layer.2.DenseReluDense.wo.lora_A.weight"},
        {"mixtral", PEFT "layers.1.block_sparse_moe.gate.weight"}, /* from modules_to_save */
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        add_adapter(cases[i][0], cases[i][1]);
        expect_refusal("", PHRASES(cases[i][1], "move " ADAPTER_CONFIG, "merge_and_unload"));
    }
    checkpoint_close(open_layers(scratch_path(""), "0"));
    delete_file(ADAPTER_CONFIG);
    expect_weights_of("mixtral");
}

static void an_adapter_elsewhere_is_ignored(UNUSED void **state)
{
    add_adapter("mixtral", PEFT "layers.0.self_attn.q_proj.lora_A.weight");
    expect_weights_of("mixtral");
    add_adapter("qwen3_5_moe", PEFT "visual.blocks.0.mlp.linear_fc1.lora_A.weight");
    expect_weights_of("qwen3_5_moe");
}

static void a_pickled_adapter_is_judged_by_its_settings(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {"{\"target_modules\": [\"q_proj\", \"w1\"]}", "target_modules"},
        {"{\"target_modules\": \".*proj\"}", "target_modules"},
        {"{\"target_modules\": [\"q_proj\"], \"modules_to_save\": [\"gate\"]}", "modules_to_save"},
        {"{\"target_modules\": [], \"target_parameters\": [\"experts.down_proj\"]}",
         "target_parameters"},
        {"{\"target_modules\": [\"q_proj\"], \"layer_replication\": [[0, 2], [1, 2]]}",
         "layer_replication"},
    };

    start_from("mixtral");
    write_text("adapter_model.bin", "PK\3\4");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_text(ADAPTER_CONFIG, cases[i][0]);
        expect_refusal("", PHRASES(cases[i][1], "move " ADAPTER_CONFIG, "merge_and_unload"));
    }
    write_text(ADAPTER_CONFIG,
               "{\"target_modules\": [\"self_attn.v_proj\"], \"modules_to_save\": [\"lm_head\"]}");
    expect_weights_of("mixtral");
}

static void an_adapter_is_no_model(UNUSED void **state)
{
    const char *const *phrases = PHRASES("adapter, without the weights", "merge_and_unload");

    add_adapter("llama", PEFT "layers.0.mlp.up_proj.lora_A.weight");
    delete_file(WEIGHTS);
    expect_refusal("", phrases);
    delete_file(CONFIG);
    for (const char *const *model = PHRASES("", ADAPTER_CONFIG, ADAPTER_WEIGHTS); *model; model++)
        expect_refusal(*model, phrases);
}

static void an_unmerged_state_is_refused(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {"w2.weight", "w2.base_layer.weight"},
        {"gate.weight", "gate.modules_to_save.default.weight"},
        {"3.w1.weight", "3.w1.lora_A.default.weight"},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start_from("mixtral");
        rename_tensors(WEIGHTS, "\"model.", "\"" PEFT);
        rename_tensors(WEIGHTS, cases[i][0], cases[i][1]);
        expect_refusal("", PHRASES(cases[i][1], "still apart", "merge_and_unload"));
    }
}

/* Names ---------------------------------------------------------------------------------------- */

static void wrappers_in_names_are_ignored(UNUSED void **state)
{
    static const char *const cases[][3] = {
        {"mixtral", "\"model.", "\"_orig_mod.model."},
        {"mixtral", "\"model.", "\"module._fsdp_wrapped_module.model._orig_mod."},
        {"mixtral", "\"model.", "\"" PEFT},
        {"mixtral", "layers.1.", "layers.1._checkpoint_wrapped_module._orig_mod."},
        {"mixtral", ".w2.", "._fsdp_wrapped_module.w2.module."},
        {"gpt_oss", ".mlp.", "._checkpoint_wrapped_module.mlp."},
        {"qwen3_5_moe", "language_model.", "language_model.language_model.language_model."},
        {"t5", "\"encoder.", "\"_forward_module.encoder."},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start_from(cases[i][0]);
        rename_tensors(WEIGHTS, cases[i][1], cases[i][2]);
        expect_weights_of(cases[i][0]);
    }
    start_from("mixtral-sharded");
    for (const char *const *file = PHRASES(INDEX, SHARD(1), SHARD(2), SHARD(3)); *file; file++)
        rename_tensors(*file, "\"model.", "\"_orig_mod.model.");
    expect_weights_of("mixtral-sharded");
}

static void another_network_is_never_taken_for_the_model(UNUSED void **state)
{
    for (const char *const *prefix = PHRASES("\"mtp.", "\"model.visual.",
                                             "\"_orig_mod.vision_tower.model.", "\"teacher.model.");
         *prefix; prefix++) {
        start_from("mixtral");
        rename_tensors(WEIGHTS, "\"model.", *prefix);
        expect_refusal("", PHRASES(*prefix + 1, "another network", "rename"));

        move(WEIGHTS, "other.safetensors");
        scratch_copy_file("mixtral-f32/" WEIGHTS, "own.safetensors");
        scratch_copy_file("mixtral-f32/" CONFIG, CONFIG);
        rename_tensors("own.safetensors", "\"model.", "\"_orig_mod.model.");
        expect_weights_of("mixtral-f32");
    }
}

static void two_models_in_one_folder_are_refused(UNUSED void **state)
{
    start_from("mixtral");
    rename_tensors(WEIGHTS, "\"model.", "\"module.model.");
    move(WEIGHTS, "a.safetensors");
    scratch_copy_file("mixtral/" WEIGHTS, "b.safetensors");
    expect_refusal("",
                   PHRASES("tensors model.layers.0.", "and module.model.layers.0.", "keep only"));
}

/* Writes one matrix or bias of every expert as MLX does: [experts, out, in], or [experts, out]. */
static void stack(struct writer *w, const struct stored_layer *layer, const struct stored *first,
                  const char *name, bool is_bias)
{
    size_t member = (size_t)((const char *)first - (const char *)layer->experts);
    char full_name[256], shape[64];

    if (!first->rows)
        return;
    for (size_t e = 0; e < layer->rule.experts; e++)
        put_matrix(w->data.out, (const void *)((const char *)&layer->experts[e] + member));
    snprintf(full_name, sizeof full_name, "%s.%s", name, is_bias ? "bias" : "weight");
    snprintf(shape, sizeof shape, is_bias ? "%u, %zu" : "%u, %zu, %zu", layer->rule.experts,
             is_bias ? first->cols : first->rows, first->cols);
    writer_name(w, full_name, storage_types[first->values.type].name, shape);
}

static void mlx_stacks_its_experts(UNUSED void **state)
{
    static const struct {
        const char *fixture, *module, *projections[3];
    } cases[] = {
        {"qwen3_moe", "mlp.switch_mlp", {"gate_proj", "up_proj", "down_proj"}},
        {"mixtral", "block_sparse_moe.switch_mlp", {"gate_proj", "up_proj", "down_proj"}},
        {"nemotron_h", "mixer.switch_mlp", {"", "fc1", "fc2"}},
        /* These families' own stacks are [experts, in, out]. */
        {"gpt_oss", "mlp.experts", {"gate_proj", "up_proj", "down_proj"}},
        {"llama4_text", "feed_forward.experts", {"gate_proj", "up_proj", "down_proj"}},
        {"qwen3_vl_moe", "mlp.switch_mlp", {"gate_proj", "up_proj", "down_proj"}},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start_from(cases[i].fixture);
        struct checkpoint *c = open_layers(scratch_path(""), NULL);
        struct writer w;
        char name[128];

        writer_open(&w);
        for (const struct stored_layer *l = c->layers; l < c->layers + c->layer_count; l++) {
            const struct stored_projection *p[] = {&l->experts->gate, &l->experts->up,
                                                   &l->experts->down};
            for (size_t j = 0; j < COUNT_OF(p); j++) {
                snprintf(name, sizeof name, "model.layers.%u.%s.%s", l->index, cases[i].module,
                         cases[i].projections[j]);
                stack(&w, l, &p[j]->matrix, name, false);
                stack(&w, l, &p[j]->bias, name, true);
            }
        }
        writer_save(&w, "stacked.safetensors");
        checkpoint_close(c);
        rename_tensors(WEIGHTS, ".experts.", "_replaced.");
        move(WEIGHTS, "rest.safetensors");
        expect_weights_of(cases[i].fixture);
    }
    rename_tensors("stacked.safetensors", "\"BF16\"", "\"U32\"");
    expect_refusal("", PHRASES("switch_mlp", "as MLX quantizes", "--dequantize"));
}

/* GGUF ----------------------------------------------------------------------------------------- */

enum { GGUF_U32 = 4, GGUF_STRING = 8, GGUF_ALIGNMENT = 32, WIDTH = 8 };

static void put_string(FILE *out, const char *text)
{
    put_number(out, strlen(text), 8);
    fputs(text, out);
}

/* settings has keys and values in turn. The one tensor is [WIDTH][WIDTH], and filled with value. */
static void write_gguf(const char *file, const char *const *settings, const char *tensor,
                       float value)
{
    struct memory_stream b;
    size_t count = 0;

    while (settings[2 * count])
        count++;
    stream_open(&b);
    fputs("GGUF", b.out);
    put_number(b.out, 3, 4);
    put_number(b.out, 1, 8);
    put_number(b.out, count, 8);
    for (; *settings; settings += 2) {
        unsigned long number = strtoul(settings[1], NULL, 10);
        put_string(b.out, settings[0]);
        put_number(b.out, number ? GGUF_U32 : GGUF_STRING, 4);
        number ? put_number(b.out, number, 4) : put_string(b.out, settings[1]);
    }
    put_string(b.out, tensor);
    put_number(b.out, 2, 4); /* the rank, the shape, the type F32 and the offset */
    put_number(b.out, WIDTH, 8);
    put_number(b.out, WIDTH, 8);
    put_number(b.out, 0, 4);
    put_number(b.out, 0, 8);
    while (ftell(b.out) % GGUF_ALIGNMENT)
        fputc(0, b.out);
    for (size_t i = 0; i < WIDTH * WIDTH; i++)
        fwrite(&value, sizeof value, 1, b.out);
    stream_save(&b, file);
}

static void a_folder_may_hold_one_gguf_model(UNUSED void **state)
{
    start_from("gguf-split");
    expect_weights_of("gguf-split/" PART(1));
    write_gguf("vision.gguf", PHRASES("general.architecture", "clip"), "v.blk.0.ffn_up.weight", 1);
    write_gguf("calibration.gguf", PHRASES("general.type", "imatrix"), "blk.0.counts", 1);
    write_text("mmproj-F16.gguf", "version https://git-lfs");
    scratch_copy_file("mixtral/" CONFIG, CONFIG);
    expect_weights_of("gguf-split/" PART(1));

    scratch_copy_file("gguf-q8_0/" GGUF, "small.gguf");
    write_text("unfinished.gguf", "GGUF");
    expect_refusal("", PHRASES("3 GGUF models", PART(1) ", small.gguf, unfinished.gguf"));
    scratch_copy_file("mixtral/" WEIGHTS, WEIGHTS);
    expect_weights_of("mixtral");

    start_from("gguf-q8_0");
    assert_int_equal(mkdir(scratch_path("Q8_0"), 0700), 0);
    move(GGUF, "Q8_0/" GGUF);
    expect_weights_of("gguf-q8_0/" GGUF);
    assert_int_equal(mkdir(scratch_path("F32"), 0700), 0);
    scratch_copy_file("gguf-llama/" GGUF, "F32/" GGUF);
    expect_refusal("", PHRASES("2 GGUF models", "F32/" GGUF ", Q8_0/" GGUF));
}

static void pieces_cut_by_bytes_must_be_joined(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {GGUF "-split-a", GGUF "-split-b"},   {GGUF ".aa", GGUF ".ab"},
        {GGUF ".001", GGUF ".002"},           {GGUF ".part9", GGUF ".part10"},
        {GGUF ".part1of2", GGUF ".part2of2"},
    };
    char command[128];
    size_t size;

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start_from("gguf-q8_0");
        char *bytes = scratch_read(GGUF, &size);
        scratch_write(cases[i][0], bytes, size / 2);
        scratch_write(cases[i][1], bytes + size / 2, size - size / 2);
        free(bytes);
        expect_weights_of("gguf-q8_0/" GGUF); /* as when they have been joined */

        delete_file(GGUF);
        snprintf(command, sizeof command, "`cat %s %s > " GGUF "`", cases[i][0], cases[i][1]);
        for (const char *const *model = PHRASES("", GGUF, cases[i][0], cases[i][1]); *model;
             model++)
            expect_refusal(*model, PHRASES(command));
    }
    delete_file(GGUF ".part2of2");
    expect_refusal("", PHRASES("into 2 pieces, and the folder has 1", "download the rest"));
    move(GGUF ".part1of2", GGUF ".1");
    expect_refusal(GGUF ".1", PHRASES("truncated", "download the file again"));
}

static void a_gguf_may_have_more_parts_than_files_may_be_open(UNUSED void **state)
{
    enum { LAYERS = 350, PARTS = 4 * LAYERS };
    static const char *const tensors[] = {"attn_q", "ffn_gate", "ffn_up", "ffn_down"};
    char file[64], tensor[64];
    struct rlimit files;
    float value;

    for (unsigned part = 0; part < PARTS; part++) {
        snprintf(file, sizeof file, "model-%05u-of-%05u.gguf", part + 1, PARTS);
        snprintf(tensor, sizeof tensor, "blk.%u.%s.weight", part / 4, tensors[part % 4]);
        write_gguf(file,
                   PHRASES("general.architecture", "llama", "llama.block_count", "350",
                           "llama.embedding_length", "8", "llama.feed_forward_length", "8"),
                   tensor, (float)part);
    }
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &files), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, files.rlim_max}), 0);
    daemon_stop(daemon_start(LIST(scratch_path(file), "--max-connections", "16")));

    /* The library leaves the limit to its caller. */
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}), 0);
    struct checkpoint *c = open_layers(scratch_path(file), NULL);
    assert_int_equal(c->open_files, 3 * LAYERS);
    for (size_t layer = 0; layer < LAYERS; layer++) {
        const struct view *down = &c->layers[layer].experts->down.matrix.values;
        assert_int_equal(pread(down->fd, &value, sizeof value, (off_t)down->offset), sizeof value);
        assert_int_equal(value, 4 * layer + 3);
    }
    checkpoint_close(c);
}

/* Changes while loading ------------------------------------------------------------------------ */

enum change { GROWN, TOUCHED, REWRITTEN, REPLACED, REMOVED, CHANGES };

static void change_file(const char *file, enum change change)
{
    struct stat before, after;
    size_t size;
    char *bytes = scratch_read(file, &size);

    assert_int_equal(stat(scratch_path(file), &before), 0);
    do { /* until the file system's clock has ticked */
        scratch_write("new", bytes, size);
        assert_int_equal(stat(scratch_path("new"), &after), 0);
    } while (memcmp(&before.st_ctim, &after.st_ctim, sizeof after.st_ctim) == 0);

    if (change == GROWN || change == REWRITTEN)
        scratch_write(file, bytes, size + (change == GROWN));
    if (change == REPLACED)
        move("new", file);
    before.st_mtim.tv_sec += change == TOUCHED; /* the others put the old time back */
    struct timespec times[] = {before.st_atim, before.st_mtim};
    assert_int_equal(utimensat(AT_FDCWD, scratch_path(file), times, 0), 0);
    if (change == REMOVED)
        delete_file(file);
    free(bytes);
}

static void a_file_that_changes_after_opening_is_named(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {"mixtral", WEIGHTS},       {"mixtral", CONFIG},     {"mixtral-sharded", SHARD(2)},
        {"mixtral-sharded", INDEX}, {"gguf-split", PART(3)},
    };
    struct error err;

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        for (enum change change = 0; change < CHANGES; change++) {
            start_from(cases[i][0]);
            struct checkpoint *c = open_layers(scratch_path(""), NULL);
            assert_ok(checkpoint_check_unchanged(c, &err));
            change_file(cases[i][1], change);
            assert_int_equal(checkpoint_check_unchanged(c, &err), ERR_INVALID);
            assert_non_null(strstr(err.message, cases[i][1]));
            checkpoint_close(c);
        }
    }
}

static void a_file_of_other_layers_may_still_be_arriving(UNUSED void **state)
{
    struct error err;

    start_from("mixtral-sharded");
    struct checkpoint *c = open_layers(scratch_path(""), "0");
    change_file(SHARD(3), GROWN);
    assert_ok(checkpoint_check_unchanged(c, &err));
    checkpoint_close(c);
}

#define IN_SCRATCH(test) cmocka_unit_test_setup_teardown(test, scratch_create, scratch_remove)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_SCRATCH(a_config_may_name_its_weights),
        IN_SCRATCH(a_stale_index_is_told_from_a_missing_file),
        IN_SCRATCH(a_link_that_dangles_is_named),
        IN_SCRATCH(an_adapter_on_the_blocks_is_refused),
        IN_SCRATCH(an_adapter_elsewhere_is_ignored),
        IN_SCRATCH(a_pickled_adapter_is_judged_by_its_settings),
        IN_SCRATCH(an_adapter_is_no_model),
        IN_SCRATCH(an_unmerged_state_is_refused),
        IN_SCRATCH(wrappers_in_names_are_ignored),
        IN_SCRATCH(another_network_is_never_taken_for_the_model),
        IN_SCRATCH(two_models_in_one_folder_are_refused),
        IN_SCRATCH(mlx_stacks_its_experts),
        IN_SCRATCH(a_folder_may_hold_one_gguf_model),
        IN_SCRATCH(pieces_cut_by_bytes_must_be_joined),
        IN_SCRATCH(a_gguf_may_have_more_parts_than_files_may_be_open),
        IN_SCRATCH(a_file_that_changes_after_opening_is_named),
        IN_SCRATCH(a_file_of_other_layers_may_still_be_arriving),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
