/* Loading models: what the structs hold, and what is refused. */
#include "base/tensor.h"
#include "onnx/model.h"
#include "onnx_writer.h"

static tenon_model *load(message file)
{
    tenon_model *model;
    tenon_error error;
    if (tenon_model_load_bytes(file.bytes, file.size, NULL, &model, &error) != TENON_OK)
        fail_msg("%s", error.message);
    return model;
}

static void assert_refused(message file, tenon_status expected, const char *phrase)
{
    tenon_model *model;
    tenon_error error;
    assert_failure(tenon_model_load_bytes(file.bytes, file.size, NULL, &model, &error), &error, expected,
                   phrase);
    assert_null(model);
    assert_int_equal(tenon_model_load_bytes(file.bytes, file.size, NULL, &model, NULL), expected);
}

static void assert_invalid(message graph, const char *phrase)
{
    assert_refused(model_of(graph), TENON_INVALID_MODEL, phrase);
}

static message sparse(message shape, message indices)
{
    return JOIN(nested(1, vector("s", TENON_INT8, 2, nested(9, ARRAY(int8_t, 7, -8)))), nested(2, indices),
                nested(3, shape));
}

static message flat_indices(int64_t first, int64_t second)
{
    return vector("", TENON_INT64, 2, JOIN(integer(7, first), integer(7, second)));
}

/* Uses every kind of field that the reader knows. */
static message sample_model(void)
{
    message branch = JOIN(node("Neg", "late", "inner", NOTHING), output("inner"));
    message attributes =
        JOIN(attribute("f", 1, real(2, 0.5f)), attribute("i", 2, integer(3, -3)),
             attribute("s", 3, text(4, "same")),
             attribute("t", 4, nested(5, vector("", TENON_INT32, 1, integer(5, 9)))),
             attribute("fs", 6, JOIN(real(7, 1), nested(7, ARRAY(float, 2, 3)))),
             attribute("is", 7, JOIN(nested(8, JOIN(varint(300), varint(INT64_MIN))), integer(8, 5))),
             attribute("ss", 8, texts(9, "a bc")), attribute("zero", 2, NOTHING),
             nested(5, JOIN(text(1, "untyped"), integer(3, 4))),
             attribute("sparse", 11, nested(22, sparse(varint(3), flat_indices(0, 2)))));
    message graph =
        JOIN(node("If", "x", "y", attribute("then_branch", 5, nested(6, branch))),
             node("Any", "x  w", "late", JOIN(text(3, "any"), text(7, "ai.onnx"), attributes)),
             node("Other", "bias", "z", text(7, "custom")), text(2, "sample"), text(10, "of a graph"),
             weight(vector("w", TENON_FLOAT32, 2, nested(9, ARRAY(float, 1, 2)))),
             weight(vector("bias", TENON_BOOL, 1, integer(5, 1))), input("x"), input("bias"), output("y"));
    return JOIN(text(2, "maker"), text(3, "1.2"), text(4, "org"), integer(5, 7), text(6, "of a model"),
                entry(14, "key", "value"), nested(8, JOIN(text(1, "custom"), integer(2, 3))),
                model_of(graph));
}

static void test_describes_the_model(void **state)
{
    (void)state;
    tenon_model *model = load(sample_model());
    const char *const properties[][2] = {
        {"producer_name", "maker"}, {"producer_version", "1.2"},   {"graph_name", "sample"},
        {"domain", "org"},          {"description", "of a model"}, {"graph_description", "of a graph"},
        {"version", "7"},           {"ir_version", "10"},          {"opset", "20"},
        {"node_count", "3"}};
    for (int i = 0; i < TN_COUNT_OF(properties); i++)
        assert_string_equal(tenon_model_property(model, properties[i][0]), properties[i][1]);
    assert_null(tenon_model_property(model, "colour"));
    assert_string_equal(tenon_model_metadata(model)[0].value, "value");
    assert_null(tenon_model_metadata(model)[1].key);

    const tenon_value_info *x = tenon_model_value(model, TENON_INPUT, 0);
    assert_string_equal(x->name, "x");
    assert_int_equal(x->dtype, TENON_FLOAT32);
    assert_int_equal(x->rank, 3);
    assert_memory_equal(x->shape, ((int64_t[]){-1, 2, -1}), 3 * sizeof(int64_t));
    assert_string_equal(x->dim_names[0], "batch");
    assert_string_equal(x->dim_names[2], "");
    assert_null(tenon_model_value(model, TENON_INPUT, 1));
    assert_string_equal(tenon_model_value(model, TENON_OPTIONAL_INPUT, 0)->name, "bias");
    assert_int_equal(tenon_model_value(model, TENON_OUTPUT, 0)->rank, -1);
    assert_int_equal(tenon_model_value_count(model, TENON_WEIGHT), 2);
    assert_int_equal(tenon_model_value_count(model, (tenon_role)9), 0);

    tenon_model_free(tn_model_retain(model));
    assert_string_equal(model->graph.inputs[1].initializer->name, "bias");
    tenon_model_free(model);
}

static void test_reads_nodes_and_attributes(void **state)
{
    (void)state;
    tenon_model *model = load(sample_model());
    /* The If comes first in the file, but its branch captures a result of "any". */
    const tn_onnx_node *any = &model->graph.nodes[0], *branching = any + 1, *other = any + 2;
    assert_string_equal(any->name, "any");
    assert_string_equal(any->domain, "");
    assert_int_equal(any->opset, 20);
    assert_string_equal(any->inputs[1], "");
    assert_string_equal(branching->name, "y");
    assert_string_equal(branching->attributes[0].graph->nodes[0].op_type, "Neg");
    assert_int_equal(other->opset, 3);

    const tn_onnx_attribute *given = any->attributes;
    assert_true(given[0].count == 1 && given[0].floats[0] == 0.5f);
    assert_true(given[1].ints[0] == -3);
    assert_string_equal(given[2].strings[0], "same");
    assert_memory_equal(given[3].tensor->data, (int32_t[]){9}, 4);
    assert_int_equal(given[4].count, 3);
    assert_memory_equal(given[4].floats, ((float[]){1, 2, 3}), 12);
    assert_int_equal(given[5].count, 3);
    assert_memory_equal(given[5].ints, ((int64_t[]){300, INT64_MIN, 5}), 24);
    assert_string_equal(given[6].strings[1], "bc");
    assert_true(given[7].count == 1 && given[7].ints[0] == 0);
    assert_true(given[8].kind == TN_ATTRIBUTE_INT && given[8].ints[0] == 4);
    assert_int_equal(given[9].kind, TN_ATTRIBUTE_TENSOR);
    assert_memory_equal(given[9].tensor->data, ((int8_t[]){7, 0, -8}), 3);
    tenon_model_free(model);
}

static void assert_elements(tenon_dtype dtype, message stored, message expected, bool in_place)
{
    message file = model_of(weight(vector("w", dtype, 2, stored)));
    tenon_model *model;
    assert_int_equal(tenon_model_load(write_file("elements.onnx", file), &model, NULL), TENON_OK);
    const tn_onnx_tensor *tensor = model->graph.initializers;
    const tn_file *mapped = model->files.items;
    assert_memory_equal(tensor->data, expected.bytes, expected.size);
    assert_int_equal(tensor->mapped, in_place);
    assert_int_equal((uintptr_t)tensor->data - (uintptr_t)mapped->bytes < mapped->size, in_place);
    tenon_model_free(model);
}

static void assert_varint_elements(tenon_dtype dtype, int field, int64_t first, int64_t second,
                                   message expected)
{
    assert_elements(dtype, JOIN(integer(field, first), integer(field, second)), expected, false);
    assert_elements(dtype, nested(field, JOIN(varint(first), varint(second))), expected, false);
}

static void test_reads_every_spelling_of_elements(void **state)
{
    (void)state;
    message floats = ARRAY(float, 1.5f, -2), doubles = ARRAY(double, 1e300, -2);
    assert_elements(TENON_FLOAT32, nested(9, floats), floats, true);
    assert_elements(TENON_FLOAT32, nested(4, floats), floats, true);
    assert_elements(TENON_FLOAT32, JOIN(real(4, 1.5f), real(4, -2)), floats, false);
    assert_elements(TENON_FLOAT64, nested(10, doubles), doubles, true);
    assert_elements(TENON_FLOAT64,
                    JOIN(nested(10, ARRAY(double, 1e300)), varint(10 * 8 + 1), ARRAY(double, -2)), doubles,
                    false);
    assert_elements(TENON_BOOL, nested(9, ARRAY(uint8_t, 0, 1)), ARRAY(uint8_t, 0, 1), true);
    assert_elements(TENON_BOOL, nested(9, ARRAY(uint8_t, 0, 255)), ARRAY(uint8_t, 0, 1), false);
    assert_varint_elements(TENON_BOOL, 5, 2, 0, ARRAY(uint8_t, 1, 0));
    assert_varint_elements(TENON_INT8, 5, -128, 127, ARRAY(int8_t, -128, 127));
    assert_varint_elements(TENON_UINT8, 5, 255, 1, ARRAY(uint8_t, 255, 1));
    assert_varint_elements(TENON_INT16, 5, -300, 300, ARRAY(int16_t, -300, 300));
    assert_varint_elements(TENON_UINT16, 5, 65535, 2, ARRAY(uint16_t, 65535, 2));
    assert_varint_elements(TENON_FLOAT16, 5, 0x3c00, 0xc000, ARRAY(uint16_t, 0x3c00, 0xc000));
    assert_varint_elements(TENON_BFLOAT16, 5, 0x3f80, 0xc000, ARRAY(uint16_t, 0x3f80, 0xc000));
    assert_varint_elements(TENON_INT32, 5, INT32_MIN, 3, ARRAY(int32_t, INT32_MIN, 3));
    assert_varint_elements(TENON_INT64, 7, INT64_MIN, INT64_MAX, ARRAY(int64_t, INT64_MIN, INT64_MAX));
    assert_varint_elements(TENON_UINT32, 11, UINT32_MAX, 4, ARRAY(uint32_t, UINT32_MAX, 4));
    assert_varint_elements(TENON_UINT64, 11, -1, 5, ARRAY(uint64_t, UINT64_MAX, 5));
}

static void test_checks_tensors(void **state)
{
    (void)state;
    assert_invalid(weight(vector("w", TENON_FLOAT32, 3, nested(9, ARRAY(float, 1, 2)))),
                   "\"w\" holds 8 bytes, but float32 [3] takes 12");
    assert_invalid(weight(vector("w", TENON_INT64, 3, integer(7, 1))), "\"w\" holds 1 elements");
    assert_invalid(weight(vector("w", TENON_INT64, -1, NOTHING)), "impossible shape [-1]");
    assert_invalid(weight(vector("w", TENON_INT64, INT64_C(1) << 40, integer(1, INT64_C(1) << 40))),
                   "impossible shape");
    assert_invalid(weight(vector("w", TENON_UNDEFINED, 0, NOTHING)), "no element type");
    assert_invalid(
        node("Constant", "", "c", attribute("value", 4, nested(5, vector("", TENON_INT8, 1, NOTHING)))),
        "the tensor of node \"c\"");
    assert_invalid(node("Constant", "", "c", attribute("value", 4, NOTHING)), "\"value\" has no value");
    message many_axes = nested(1, LITERAL("\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1"));
    assert_refused(model_of(weight(vector("w", TENON_INT8, 0, many_axes))), TENON_UNSUPPORTED, "17 axes");

    assert_refused(model_of(weight(vector("w", TENON_STRING, 1, nested(6, LITERAL("a\0b"))))),
                   TENON_UNSUPPORTED, "zero byte");
    assert_invalid(weight(vector("w", TENON_STRING, 2, text(6, "one"))), "holds 1 elements");

    const tenon_dtype complex64 = (tenon_dtype)14;
    tenon_model *model = load(model_of(JOIN(weight(vector("unused", complex64, 1, text(9, "12345678"))),
                                            weight(vector("empty", TENON_FLOAT32, 0, NOTHING)))));
    assert_null(model->graph.initializers[0].data);
    assert_non_null(model->graph.initializers[1].data);
    tenon_model_free(model);
}

static void test_makes_sparse_initializers_dense(void **state)
{
    (void)state;
    message shape = JOIN(varint(2), varint(3));
    message coordinates =
        JOIN(integer(1, 2), vector("", TENON_INT64, 2, nested(9, ARRAY(int64_t, 0, 1, 1, 2))));
    message spellings[] = {flat_indices(1, 5), coordinates};
    for (int i = 0; i < TN_COUNT_OF(spellings); i++) {
        tenon_model *model = load(model_of(JOIN(nested(15, sparse(shape, spellings[i])), output("s"))));
        assert_int_equal(model->graph.initializers->rank, 2);
        assert_memory_equal(model->graph.initializers->data, ((int8_t[]){0, 7, 0, 0, 0, -8}), 6);
        tenon_model_free(model);
    }
    assert_invalid(nested(15, sparse(shape, flat_indices(1, 6))), "index 6");
    assert_invalid(nested(15, sparse(shape, flat_indices(-1, 2))), "index -1");
    assert_invalid(nested(15, sparse(varint(6), coordinates)), "do not match");
    assert_refused(model_of(nested(15, sparse(varint(INT64_C(1) << 36), flat_indices(0, 1)))),
                   TENON_UNSUPPORTED, "store it densely");
}

static void test_checks_versions(void **state)
{
    (void)state;
    tenon_model_free(load(versioned_model(3, 1, NOTHING)));
    tenon_model_free(load(versioned_model(13, 26, NOTHING)));
    assert_refused(versioned_model(3, 0, NOTHING), TENON_UNSUPPORTED, "version_converter");
    assert_refused(versioned_model(13, 27, NOTHING), TENON_UNSUPPORTED, "opset 27");
    assert_invalid(node("Op", "", "y", text(7, "com.example")),
                   "\"com.example\", which the model does not import");

    /* Old files had to list each initializer as an input, which does not make it overridable. */
    tenon_model *old =
        load(versioned_model(3, 9, JOIN(input("w"), weight(vector("w", TENON_INT8, 0, NOTHING)))));
    assert_int_equal(old->graph.input_count, 0);
    tenon_model_free(old);
}

static message branch_node(const char *result, message graph)
{
    return node("If", "", result, attribute("then_branch", 5, nested(6, graph)));
}

static void test_checks_names(void **state)
{
    (void)state;
    message w = weight(vector("w", TENON_INT8, 0, NOTHING));
    assert_invalid(node("Neg", "ghost", "y", NOTHING), "node \"y\" (Neg) reads \"ghost\"");
    assert_invalid(output("ghost"), "output \"ghost\"");
    assert_invalid(JOIN(input("x"), node("Neg", "x", "x", NOTHING)), "\"x\" is defined twice");
    assert_invalid(JOIN(input("x"), input("x")), "\"x\" is defined twice");
    assert_invalid(JOIN(w, w), "\"w\" is defined twice");
    assert_invalid(JOIN(w, input("w"), input("w")), "\"w\" is defined twice");
    assert_invalid(input(""), "no name");
    assert_invalid(nested(11, nested(1, LITERAL("a\0b"))), "zero byte");
    assert_invalid(JOIN(node("Neg", "b", "a", NOTHING), node("Abs", "a", "b", NOTHING)),
                   "cycle: node \"b\" (Abs) needs a result of node \"a\"");
    assert_invalid(node("Neg", "a", "a", NOTHING), "cycle");
    assert_invalid(branch_node("y", output("y")), "cycle");
    assert_invalid(JOIN(branch_node("y", node("Op", "", "inner", NOTHING)), output("inner")), "\"inner\"");

    /* Merged decoders give a branch's result the name of the If's own. */
    tenon_model_free(load(model_of(branch_node("y", JOIN(node("Op", "", "y", NOTHING), output("y"))))));
}

static void test_sorts_a_long_reversed_chain(void **state)
{
    (void)state;
    enum { LENGTH = 50000 };
    message *parts = calloc(LENGTH + 1, sizeof *parts);
    char from[16], to[16];
    for (int i = 0; i < LENGTH; i++) {
        sprintf(from, "%d", LENGTH - i - 1);
        sprintf(to, "%d", LENGTH - i);
        parts[i] = nested(1, JOIN(text(1, from), text(2, to), LITERAL("\x22\3Neg")));
    }
    parts[LENGTH] = input("0");
    tenon_model *model = load(model_of(join_all(parts, LENGTH + 1)));
    for (int i = 0; i < LENGTH; i++)
        assert_int_equal(atoi(model->graph.nodes[i].inputs[0]), i);
    tenon_model_free(model);
    free(parts);
}

static void test_bounds_nesting(void **state)
{
    (void)state;
    message graph = NOTHING;
    for (int depth = 1; depth <= 200; depth++) {
        if (depth == 32)
            tenon_model_free(load(model_of(graph)));
        graph = branch_node("y", graph);
    }
    assert_refused(model_of(graph), TENON_UNSUPPORTED, "nested more than 32 deep");
}

static void test_names_other_formats(void **state)
{
    (void)state;
    const struct {
        message content;
        const char *phrase;
    } files[] = {
        {NOTHING, "is empty"},
        {LITERAL("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"), "git lfs pull"},
        {LITERAL("\n<!DOCTYPE html><html></html>"), "HTML"},
        {LITERAL("{\"error\": \"not found\"}"), "JSON"},
        {LITERAL("PK\3\4\0\0"), "zip archive"},
        {LITERAL("\x80\2\x8a\nl"), "pickle"},
        {LITERAL("\2\0\0\0\0\0\0\0{}"), "safetensors"},
        {LITERAL("GGUF\3\0\0\0"), "GGUF"},
        {LITERAL("\x14\0\0\0ORTM\0\0"), ".ort file"},
    };
    for (int i = 0; i < TN_COUNT_OF(files); i++)
        assert_refused(files[i].content, TENON_INVALID_MODEL, files[i].phrase);

    tenon_model *model;
    tenon_error error;
    assert_failure(tenon_model_load(write_file("empty.onnx", NOTHING), &model, &error), &error,
                   TENON_INVALID_MODEL, "empty.onnx: the file is empty");
    assert_failure(tenon_model_load(scratch_path("absent.onnx"), &model, &error), &error, TENON_FILE_ERROR,
                   "absent.onnx");
    assert_failure(tenon_model_load(scratch_folder, &model, &error), &error, TENON_FILE_ERROR, "folder");
    assert_failure(tenon_model_load(NULL, &model, &error), &error, TENON_INVALID_ARGUMENT, "path");
}

static void test_refuses_every_truncation(void **state)
{
    (void)state;
    message whole = sample_model();
    for (size_t size = 1; size < whole.size; size++) {
        /* This model imports one domain early on, so losing only its last field loses just the other. */
        bool lacks_default_domain = size == whole.size - nested(8, integer(2, 20)).size;
        assert_refused((message){whole.bytes, size}, TENON_INVALID_MODEL,
                       lacks_default_domain ? "does not import" : "cut off");
    }
}

/* Reads all that the structs point to, for the sanitizers to check. */
static size_t touch_tensor(const tn_onnx_tensor *tensor)
{
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    assert_true(count >= 0 && tensor->rank <= TN_MAX_RANK);
    assert_int_equal(tensor->data != NULL, tenon_dtype_size(tensor->dtype) != 0);
    size_t sum = strlen(tensor->name);
    for (size_t i = 0; i < (size_t)count * tenon_dtype_size(tensor->dtype); i++)
        sum += ((const uint8_t *)tensor->data)[i];
    return sum;
}

static size_t touch_graph(const tn_onnx_graph *graph)
{
    size_t sum = 1 + strlen(graph->name);
    for (int i = 0; i < graph->initializer_count; i++)
        sum += touch_tensor(&graph->initializers[i]);
    for (int i = 0; i < graph->node_count; i++) {
        const tn_onnx_node *each = &graph->nodes[i];
        for (int k = 0; k < each->input_count; k++)
            sum += strlen(each->inputs[k]);
        for (int k = 0; k < each->attribute_count; k++) {
            const tn_onnx_attribute *given = &each->attributes[k];
            sum += given->kind == TN_ATTRIBUTE_TENSOR ? touch_tensor(given->tensor) : 0;
            sum += given->kind == TN_ATTRIBUTE_GRAPH ? touch_graph(given->graph) : 0;
        }
    }
    return sum;
}

static void test_survives_every_corrupt_byte(void **state)
{
    (void)state;
    message whole = sample_model();
    uint8_t *bytes = (uint8_t *)whole.bytes;
    int loaded = 0, refused = 0;
    for (size_t at = 0; at < whole.size; at++) {
        for (int change = 1; change < 256; change++) {
            bytes[at] ^= (uint8_t)change;
            tenon_model *model;
            tenon_error error;
            tenon_status status = tenon_model_load_bytes(bytes, whole.size, NULL, &model, &error);
            if (status == TENON_OK)
                loaded += touch_graph(&model->graph) > 0;
            else if (status == TENON_INVALID_MODEL || status == TENON_UNSUPPORTED)
                refused++;
            else
                fail_msg("byte %zu: %s", at, error.message);
            tenon_model_free(model);
            bytes[at] ^= (uint8_t)change;
        }
    }
    assert_true(loaded > 0 && refused > loaded);
}

static void test_survives_running_out_of_memory(void **state)
{
    (void)state;
    const char *path = write_file("sample.onnx", sample_model());
    tenon_model *model = NULL;
    for (int allowed = 0; !model; allowed++) {
        allocations_allowed = allowed;
        tn_set_allocation_gate(limit_allocations);
        tenon_status status = tenon_model_load(path, &model, NULL);
        tn_set_allocation_gate(NULL);
        assert_int_equal(status, model ? TENON_OK : TENON_OUT_OF_MEMORY);
    }
    tenon_model_free(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_describes_the_model),
        cmocka_unit_test(test_reads_nodes_and_attributes),
        cmocka_unit_test(test_reads_every_spelling_of_elements),
        cmocka_unit_test(test_checks_tensors),
        cmocka_unit_test(test_makes_sparse_initializers_dense),
        cmocka_unit_test(test_checks_versions),
        cmocka_unit_test(test_checks_names),
        cmocka_unit_test(test_sorts_a_long_reversed_chain),
        cmocka_unit_test(test_bounds_nesting),
        cmocka_unit_test(test_names_other_formats),
        cmocka_unit_test(test_refuses_every_truncation),
        cmocka_unit_test(test_survives_every_corrupt_byte),
        cmocka_unit_test(test_survives_running_out_of_memory),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
