/* Loading and saving single tensors. The Python tests compare these files with NumPy's and onnx's own. */
#include "base/tensor.h"
#include "onnx_writer.h"

static message npy(uint8_t version, const char *dictionary, message elements)
{
    uint32_t length = (uint32_t)strlen(dictionary);
    return JOIN(LITERAL("\x93NUMPY"), ARRAY(uint8_t, version, 0),
                (message){(const uint8_t *)&length, version == 1 ? 2 : 4},
                (message){(const uint8_t *)dictionary, length}, elements);
}

static void assert_loads(message file, tenon_dtype dtype, const char *shape, message elements)
{
    tenon_tensor tensor;
    tenon_error error;
    tn_shape_text shape_text;
    if (tenon_tensor_load(write_file("tensor", file), &tensor, &error) != TENON_OK)
        fail_msg("%s", error.message);
    assert_int_equal(tensor.dtype, dtype);
    assert_string_equal(tn_format_shape(&shape_text, tensor.rank, tensor.shape), shape);
    assert_null(tensor.strides);
    assert_memory_equal(tensor.data, elements.bytes, elements.size);
    tenon_tensor_free(&tensor);
}

static void assert_refused(message file, tenon_status expected, const char *phrase)
{
    tenon_tensor tensor;
    tenon_error error;
    assert_failure(tenon_tensor_load(write_file("tensor", file), &tensor, &error), &error, expected, phrase);
    assert_null(tensor.owner);
}

static void test_loads_npy_in_every_layout(void **state)
{
    (void)state;
    message rows = ARRAY(int16_t, 1, 2, 3, 4, 5, 6);
    for (uint8_t version = 1; version <= 3; version++)
        assert_loads(npy(version, "{'descr': '<i2', 'fortran_order': False, 'shape': (2, 3), }  \n", rows),
                     TENON_INT16, "[2, 3]", rows);
    assert_loads(npy(1, "{\"shape\":(2L,3L),\"fortran_order\":True,\"descr\":\">i2\"}",
                     LITERAL("\0\1\0\4\0\2\0\5\0\3\0\6")),
                 TENON_INT16, "[2, 3]", rows);
    assert_loads(npy(1, "{'descr': '|b1', 'fortran_order': False, 'shape': ()}", LITERAL("\7")), TENON_BOOL,
                 "[]", LITERAL("\1"));
    assert_loads(npy(1, "{'descr': '<f8', 'fortran_order': True, 'shape': (0, 4)}", NOTHING), TENON_FLOAT64,
                 "[0, 4]", NOTHING);
}

static void test_refuses_what_it_cannot_hold(void **state)
{
    (void)state;
    assert_refused(npy(1, "{'descr': '|O', 'shape': ()}", NOTHING), TENON_UNSUPPORTED, "\"|O\"");
    assert_refused(npy(1, "{'descr': [('a', '<f4')], 'shape': ()}", NOTHING), TENON_UNSUPPORTED,
                   "structured");
    assert_refused(npy(1, "{'descr': '<V2', 'shape': ()}", NOTHING), TENON_UNSUPPORTED, "bfloat16");
    assert_refused(npy(1, "{'descr': '<f4', 'shape': (99999999999999999999,)}", NOTHING),
                   TENON_INVALID_ARGUMENT, "impossible shape");
    assert_refused(npy(1, "{'descr': '<f4'}", NOTHING), TENON_INVALID_ARGUMENT, "damaged header");
    assert_refused(npy(4, "{}", NOTHING), TENON_INVALID_ARGUMENT, "unknown version");
    assert_refused(vector("z", (tenon_dtype)14, 1, text(9, "12345678")), TENON_UNSUPPORTED, "complex64");
    assert_refused(LITERAL("PK\3\4"), TENON_INVALID_ARGUMENT, ".npz");
    assert_refused(NOTHING, TENON_INVALID_ARGUMENT, "empty");
}

static void test_survives_damage_at_every_position(void **state)
{
    (void)state;
    message elements = ARRAY(int16_t, 1, 2, 3, 4, 5, 6);
    message files[] = {npy(1, "{'descr':'>i2','fortran_order':True,'shape':(2,3)}", elements),
                       vector("name", TENON_INT16, 6, nested(9, elements))};
    for (int i = 0; i < TN_COUNT_OF(files); i++) {
        uint8_t *bytes = (uint8_t *)files[i].bytes;
        for (size_t at = 0; at < files[i].size; at++) {
            assert_refused((message){bytes, at}, TENON_INVALID_ARGUMENT, "tensor: ");
            for (int bit = 0; bit < 8; bit++) {
                bytes[at] ^= (uint8_t)(1 << bit);
                tenon_tensor tensor;
                tenon_status status = tenon_tensor_load(write_file("damaged", files[i]), &tensor, NULL);
                assert_int_equal(status == TENON_OK, tensor.owner != NULL);
                assert_true(tn_tensor_bytes(&tensor) <= elements.size);
                tenon_tensor_free(&tensor);
                bytes[at] ^= (uint8_t)(1 << bit);
            }
        }
    }
}

static void test_saves_every_type(void **state)
{
    (void)state;
    uint8_t bytes[6 * 8] = {1, 0, 1, 1, 0, 1, 9, 8, 7, 6, 5, 4};
    for (tenon_dtype dtype = 0; dtype < TN_DTYPE_LIMIT; dtype++) {
        for (int as_proto = 0; as_proto < 2 && dtype != TENON_STRING; as_proto++) {
            const char *path = scratch_path(as_proto ? "saved.pb" : "saved.npy");
            tenon_tensor saved = {"name", dtype, 2, (int64_t[]){3, 2}, NULL, bytes}, loaded;
            tenon_error error;
            tenon_status status = tenon_tensor_save(path, &saved, &error);
            if (tenon_dtype_size(dtype) == 0 || (dtype == TENON_BFLOAT16 && !as_proto)) {
                assert_failure(status, &error, TENON_INVALID_ARGUMENT,
                               dtype == TENON_BFLOAT16 ? ".pb" : "type");
                continue;
            }
            assert_int_equal(status, TENON_OK);
            assert_int_equal(tenon_tensor_load(path, &loaded, NULL), TENON_OK);
            assert_string_equal(loaded.name, as_proto ? "name" : "");
            assert_true(loaded.dtype == dtype && loaded.rank == 2 && loaded.shape[0] == 3);
            assert_memory_equal(loaded.data, bytes, 6 * tenon_dtype_size(dtype));
            tenon_tensor_free(&loaded);
        }
    }
}

static void test_checks_what_it_saves(void **state)
{
    (void)state;
    tenon_error error;
    tenon_tensor tensor = {NULL, TENON_INT8, 1, (int64_t[]){2}, (int64_t[]){2}, (int8_t[]){1, 2, 3}};
    assert_failure(tenon_tensor_save(scratch_path("a.pb"), &tensor, &error), &error, TENON_INVALID_ARGUMENT,
                   "not dense");
    tensor.strides = NULL;
    assert_failure(tenon_tensor_save(scratch_path("absent/a.pb"), &tensor, &error), &error, TENON_FILE_ERROR,
                   "absent/a.pb");
}

static void test_survives_running_out_of_memory(void **state)
{
    (void)state;
    const char *path = write_file("tensor", vector("name", TENON_INT8, 1, integer(5, 3)));
    tenon_tensor tensor = {0};
    for (int allowed = 0; !tensor.owner; allowed++) {
        allocations_allowed = allowed;
        tn_set_allocation_gate(limit_allocations);
        tenon_status status = tenon_tensor_load(path, &tensor, NULL);
        tn_set_allocation_gate(NULL);
        assert_int_equal(status, tensor.owner ? TENON_OK : TENON_OUT_OF_MEMORY);
    }
    tenon_tensor_free(&tensor);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_loads_npy_in_every_layout),
        cmocka_unit_test(test_refuses_what_it_cannot_hold),
        cmocka_unit_test(test_survives_damage_at_every_position),
        cmocka_unit_test(test_saves_every_type),
        cmocka_unit_test(test_checks_what_it_saves),
        cmocka_unit_test(test_survives_running_out_of_memory),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
