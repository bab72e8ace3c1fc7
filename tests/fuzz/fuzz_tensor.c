/* The readers of .npy, .npz and .pb files. A tensor that loads must also come back from a file unchanged. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/tensor.h"
#include "fuzz.h"

static void require_same(const tenon_tensor *got, const tenon_tensor *want)
{
    FUZZ_REQUIRE(tn_has_type_and_shape(got, want));
    if (want->dtype != TENON_STRING)
        FUZZ_REQUIRE(memcmp(got->data, want->data, tn_tensor_bytes(want)) == 0);
    for (int64_t i = 0; want->dtype == TENON_STRING && i < tn_element_count(want->rank, want->shape); i++)
        FUZZ_REQUIRE(strcmp(tn_string_at(got, i), tn_string_at(want, i)) == 0);
}

static void save_and_load(const tenon_tensor *tensor, const char *extension)
{
    char path[PATH_MAX];
    tenon_tensor again;
    tenon_error error;
    snprintf(path, sizeof path, "%s.%s", fuzz_scratch_path(), extension);
    if (!fuzz_succeeded(tenon_tensor_save(path, tensor, &error), &error))
        return;
    if (fuzz_succeeded(tenon_tensor_load(path, &again, &error), &error))
        require_same(&again, tensor);
    else
        FUZZ_REQUIRE(error.status == TENON_OUT_OF_MEMORY);
    tenon_tensor_free(&again);
    unlink(path);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static const tenon_value_info declarations[] = {
        {""},
        {"x"},
        {"x", .container = TENON_SEQUENCE},
        {"x", .may_be_absent = 1},
        {"x", .container = TENON_SEQUENCE, .may_be_absent = 1},
    };
    const char *path = fuzz_write_file(bytes, size);
    for (int i = 0; i < TN_COUNT_OF(declarations); i++) {
        tenon_tensor tensor;
        tenon_error error;
        fuzz_start_trial();
        if (!fuzz_succeeded(tenon_value_load(path, &declarations[i], &tensor, &error), &error))
            continue;
        fuzz_read_tensor(&tensor);
        fuzz_accepted += i == 0;
        if (i == 0)
            save_and_load(&tensor, size % 2 ? "pb" : "npy");
        tenon_tensor_free(&tensor);
    }
    return 0;
}
