/* Weights in files beside the model. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "onnx/model.h"
#include "onnx_writer.h"

#define WEIGHTS LITERAL("0123456789")

/* Four bytes. `offset` and `length` may be NULL. */
static message external(const char *name, const char *location, const char *offset, const char *length)
{
    return weight(vector(name, TENON_UINT8, 4,
                         JOIN(entry(13, "location", location), offset ? entry(13, "offset", offset) : NOTHING,
                              length ? entry(13, "length", length) : NOTHING, integer(14, 1))));
}

static void make_folder(const char *name)
{
    assert_int_equal(mkdir(scratch_path(name), 0700), 0);
}

static void make_link(const char *name, const char *target)
{
    assert_int_equal(symlink(target, scratch_path(name)), 0);
}

static int set_up(void **state)
{
    if (make_scratch(state) != 0)
        return -1;
    make_folder("model");
    make_folder("model/sub");
    write_file("model/weights", WEIGHTS);
    write_file("model/sub/more", LITERAL("abcd"));
    write_file("private", WEIGHTS);
    return 0;
}

static tenon_model *load(const char *path)
{
    tenon_model *model;
    tenon_error error;
    if (tenon_model_load(path, &model, &error) != TENON_OK)
        fail_msg("%s", error.message);
    return model;
}

static void assert_refused(message graph, tenon_status expected, const char *phrase)
{
    tenon_model *model;
    tenon_error error;
    const char *path = write_file("model/model.onnx", model_of(graph));
    assert_failure(tenon_model_load(path, &model, &error), &error, expected, phrase);
}

static void test_maps_each_file_once(void **state)
{
    (void)state;
    message graph = JOIN(external("a", "weights", NULL, NULL), external("b", "./weights", "6", "4"),
                         external("c", "sub/../weights", "1", NULL), external("d", "sub//more", "0", "4"));
    tenon_model *model = load(write_file("model/model.onnx", model_of(graph)));
    const char *const expected[] = {"0123", "6789", "1234", "abcd"};
    for (int i = 0; i < TN_COUNT_OF(expected); i++) {
        assert_memory_equal(model->graph.initializers[i].data, expected[i], 4);
        assert_true(model->graph.initializers[i].mapped);
    }
    assert_int_equal(model->files.count, 3);
    tenon_model_free(model);
}

static void test_checks_offsets_and_lengths(void **state)
{
    (void)state;
    assert_refused(external("w", "weights", "7", NULL), TENON_INVALID_MODEL, "which has only 10");
    assert_refused(external("w", "weights", "18446744073709551615", NULL), TENON_INVALID_MODEL, "only 10");
    assert_refused(external("w", "weights", "18446744073709551616", NULL), TENON_INVALID_MODEL,
                   "not a number");
    assert_refused(external("w", "weights", "-1", NULL), TENON_INVALID_MODEL, "not a number");
    assert_refused(external("w", "weights", "", NULL), TENON_INVALID_MODEL, "not a number");
    assert_refused(external("w", "weights", "0", "3"), TENON_INVALID_MODEL, "take 4 bytes");
}

static void test_names_a_bad_weights_file(void **state)
{
    (void)state;
    write_file("model/pointer", LITERAL("version https://git-lfs.github.com/spec/v1\n"));
    write_file("model/empty", NOTHING);
    assert_refused(external("w", "gone", NULL, NULL), TENON_FILE_ERROR,
                   "weights file \"gone\", which is missing");
    assert_refused(external("w", "sub", NULL, NULL), TENON_FILE_ERROR, "folder");
    assert_refused(external("w", "pointer", NULL, NULL), TENON_INVALID_MODEL, "Git LFS pointer");
    assert_refused(external("w", "empty", NULL, NULL), TENON_INVALID_MODEL, "cut off");
    assert_refused(external("w", "", NULL, NULL), TENON_INVALID_MODEL, "names no file");
}

static void test_stays_inside_the_folder(void **state)
{
    (void)state;
    make_link("model/leak", "../private");
    make_link("model/up", "..");
    make_folder("model-other");
    write_file("model-other/weights", WEIGHTS);
    const char *const locations[] = {"../private", "sub/../../private", scratch_path("private"),
                                     "leak",       "up/private",        "up/model-other/weights"};
    for (int i = 0; i < TN_COUNT_OF(locations); i++)
        assert_refused(external("w", locations[i], NULL, NULL), TENON_INVALID_MODEL,
                       "outside the model's folder");
}

/* The system follows links through any length of path, but realpath() gives up at PATH_MAX. */
static void test_a_link_that_cannot_be_resolved_is_not_followed(void **state)
{
    (void)state;
    enum { DEPTH = PATH_MAX / NAME_MAX + 1 };
    char long_name[NAME_MAX + 1] = "", location[4 * DEPTH] = "", way_out[4 * DEPTH + 16] = "../private";
    memset(long_name, 'x', NAME_MAX);
    int folders[DEPTH + 1] = {open(scratch_path("model"), O_RDONLY)};
    for (int i = 0; i < DEPTH; i++) {
        assert_true(mkdirat(folders[i], long_name, 0700) == 0 && symlinkat(long_name, folders[i], "s") == 0);
        folders[i + 1] = openat(folders[i], long_name, O_RDONLY);
        memcpy(location + 2 * i, "s/w", sizeof "s/w");
        memcpy(way_out + 3 * i, "../../private", sizeof "../../private");
    }
    assert_int_equal(symlinkat(way_out, folders[DEPTH], "w"), 0);
    assert_int_equal(faccessat(folders[0], location, R_OK, 0), 0);

    assert_refused(external("w", location, NULL, NULL), TENON_FILE_ERROR, "unreadable");

    unlinkat(folders[DEPTH], "w", 0);
    for (int i = DEPTH; i > 0; i--) {
        close(folders[i]);
        unlinkat(folders[i - 1], "s", 0);
        unlinkat(folders[i - 1], long_name, AT_REMOVEDIR);
    }
    close(folders[0]);
}

static void test_loads_from_a_hub_cache(void **state)
{
    (void)state;
    const char *const folders[] = {"repo", "repo/blobs", "repo/snapshots", "repo/snapshots/1",
                                   "repo/snapshots/1/onnx"};
    for (int i = 0; i < TN_COUNT_OF(folders); i++)
        make_folder(folders[i]);
    message file = model_of(external("w", "model.onnx_data", "2", "4"));
    write_file("repo/blobs/aa", file);
    write_file("repo/blobs/bb", WEIGHTS);
    make_link("repo/snapshots/1/onnx/model.onnx", "../../../blobs/aa");
    make_link("repo/snapshots/1/onnx/model.onnx_data", "../../../blobs/bb");

    tenon_model *model = load(scratch_path("repo/snapshots/1/onnx/model.onnx"));
    assert_memory_equal(model->graph.initializers->data, "2345", 4);
    tenon_model_free(model);
    const char *folder = scratch_path("repo/snapshots/1/onnx");
    assert_int_equal(tenon_model_load_bytes(file.bytes, file.size, folder, &model, NULL), TENON_OK);
    assert_memory_equal(model->graph.initializers->data, "2345", 4);
    tenon_model_free(model);
}

static void test_loads_through_links_to_another_folder(void **state)
{
    (void)state;
    write_file("model/model.onnx", model_of(external("w", "weights", NULL, NULL)));
    make_folder("farm");
    make_link("farm/model.onnx", "../model/model.onnx");
    make_link("farm/weights", "../model/weights");
    tenon_model *model = load(scratch_path("farm/model.onnx"));
    assert_memory_equal(model->graph.initializers->data, "0123", 4);
    tenon_model_free(model);
}

static void test_bytes_need_a_folder(void **state)
{
    (void)state;
    message file = model_of(external("w", "weights", NULL, NULL));
    tenon_model *model;
    tenon_error error;
    assert_failure(tenon_model_load_bytes(file.bytes, file.size, NULL, &model, &error), &error,
                   TENON_INVALID_ARGUMENT, "load the model by its path");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_maps_each_file_once),
        cmocka_unit_test(test_checks_offsets_and_lengths),
        cmocka_unit_test(test_names_a_bad_weights_file),
        cmocka_unit_test(test_stays_inside_the_folder),
        cmocka_unit_test(test_a_link_that_cannot_be_resolved_is_not_followed),
        cmocka_unit_test(test_loads_from_a_hub_cache),
        cmocka_unit_test(test_loads_through_links_to_another_folder),
        cmocka_unit_test(test_bytes_need_a_folder),
    };
    return cmocka_run_group_tests(tests, set_up, remove_scratch);
}
