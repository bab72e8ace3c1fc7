/* The cache of GPU kernels, which needs no GPU: who may use it, and what it survives. */
#include <glob.h>
#include <pthread.h>
#include <sys/stat.h>

#include "device/gpu/disk_cache.h"
#include "onnx_writer.h"
#include "processes.h"

#define NOBODY 65534
#define IMAGE_BYTES 50000

static uint8_t images[2][IMAGE_BYTES];
static const tn_digest key = {{7}};

static tn_disk_cache open_in(const char *home)
{
    tn_disk_cache cache;
    setenv("HOME", home, 1);
    tn_disk_cache_open(&cache);
    return cache;
}

static void add(const tn_disk_cache *cache, int image)
{
    tn_digest module = tn_sha256(images[image], IMAGE_BYTES);
    if (tn_disk_cache_add_module(cache, module, images[image], IMAGE_BYTES))
        tn_disk_cache_add_kernel(cache, key, module);
}

enum { MISSING = -1, WRONG = -2 };

/* Which image the cache has for the key. */
static int find(const tn_disk_cache *cache)
{
    tn_digest module;
    tn_file file;
    if (!tn_disk_cache_find_kernel(cache, key, &module) || !tn_disk_cache_map_module(cache, module, &file))
        return MISSING;
    int found = WRONG;
    for (int i = 0; i < TN_COUNT_OF(images); i++)
        found = file.size == IMAGE_BYTES && memcmp(file.bytes, images[i], IMAGE_BYTES) == 0 ? i : found;
    tn_file_unmap(&file);
    return found;
}

/* The one file of the cache that matches. */
static const char *only_file(const tn_disk_cache *cache, const char *pattern)
{
    char *path = scratch(PATH_MAX);
    glob_t matches;
    snprintf(path, PATH_MAX, "%s/%s", cache->folder, pattern);
    assert_int_equal(glob(path, 0, NULL, &matches), 0);
    assert_int_equal(matches.gl_pathc, 1);
    snprintf(path, PATH_MAX, "%s", matches.gl_pathv[0]);
    globfree(&matches);
    return path;
}

static mode_t mode_of(const char *path)
{
    struct stat facts;
    assert_int_equal(stat(path, &facts), 0);
    return facts.st_mode & 0777;
}

static int set_up(void **state)
{
    for (int i = 0; i < 2 * IMAGE_BYTES; i++)
        images[i % 2][i / 2] = (uint8_t)(i * 31 % 251);
    umask(0);
    unsetenv("TENON_CACHE_DIR");
    unsetenv("XDG_CACHE_HOME");
    return make_scratch(state);
}

static void only_its_user_can_see_into_it(void **state)
{
    (void)state;
    tn_disk_cache cache = open_in(scratch_path("private"));
    add(&cache, 0);
    assert_int_equal(find(&cache), 0);
    assert_int_equal(mode_of(scratch_path("private/.cache/tenon")), 0700);
    assert_int_equal(mode_of(cache.folder), 0700);
    assert_int_equal(mode_of(only_file(&cache, "*.kernel")), 0600);
    assert_int_equal(mode_of(only_file(&cache, "*.module")), 0600);
}

static void a_folder_that_others_can_write_is_not_used(void **state)
{
    (void)state;
    tn_disk_cache cache = open_in(scratch_path("shared"));
    add(&cache, 0);
    for (mode_t others = 020; others; others >>= 3) {
        assert_int_equal(chmod(cache.folder, 0700 | others), 0);
        tn_disk_cache again = open_in(scratch_path("shared"));
        assert_int_equal(find(&again), MISSING);
    }
}

/* The owner of a folder further up can put another in the cache's place, after that has been checked. */
static void an_entry_that_others_could_have_made_is_not_used(void **state)
{
    (void)state;
    tn_disk_cache cache = open_in(scratch_path("replaced"));
    add(&cache, 0);
    const char *entry = only_file(&cache, "*.kernel");
    assert_int_equal(chmod(entry, 0606), 0);
    assert_int_equal(find(&cache), MISSING);

    add(&cache, 0);
    assert_int_equal(rename(entry, scratch_path("elsewhere")), 0);
    assert_int_equal(symlink(scratch_path("elsewhere"), entry), 0);
    assert_int_equal(find(&cache), MISSING);

    add(&cache, 0);
    assert_int_equal(find(&cache), 0);
    if (geteuid() == 0 && chown(entry, NOBODY, NOBODY) == 0)
        assert_int_equal(find(&cache), MISSING);
}

static void a_damaged_entry_is_missing_until_it_is_added_again(void **state)
{
    (void)state;
    tn_disk_cache cache = open_in(scratch_path("damaged"));
    add(&cache, 1);
    const char *paths[] = {only_file(&cache, "*.kernel"), only_file(&cache, "*.module")};
    const off_t sizes[] = {0, 1, sizeof key - 1, sizeof key + 1, IMAGE_BYTES - 1, IMAGE_BYTES + 1};
    for (int i = 0; i < TN_COUNT_OF(paths); i++) {
        for (int k = 0; k <= TN_COUNT_OF(sizes); k++) {
            FILE *file = fopen(paths[i], "r+");
            int first = getc(file);
            rewind(file);
            assert_true(k < TN_COUNT_OF(sizes) ? ftruncate(fileno(file), sizes[k]) == 0
                                               : putc(first ^ 1, file) != EOF);
            fclose(file);
            assert_int_equal(find(&cache), MISSING);
            add(&cache, 1);
            assert_int_equal(find(&cache), 1);
        }
    }
}

static void *write_and_read(void *cache)
{
    for (int turn = 0; turn < 20; turn++) {
        add(cache, turn % 2);
        if (find(cache) < 0)
            return NULL;
    }
    return cache;
}

static bool two_threads_always_find_an_image(void *cache)
{
    pthread_t other;
    void *others_result;
    if (pthread_create(&other, NULL, write_and_read, cache) != 0)
        return false;
    void *own_result = write_and_read(cache);
    return pthread_join(other, &others_result) == 0 && own_result && others_result;
}

static void concurrent_writers_never_show_half_an_entry(void **state)
{
    (void)state;
    enum { PROCESSES = 3 };
    tn_disk_cache cache = open_in(scratch_path("busy"));
    for (int i = 0; i < PROCESSES; i++) {
        if (fork() == 0)
            _exit(!two_threads_always_find_an_image(&cache));
    }
    for (int i = 0, status; i < PROCESSES; i++)
        assert_true(wait(&status) > 0 && status == 0);
    only_file(&cache, "*.kernel*");
}

/* Root may write anywhere, so it first becomes someone else. */
static bool finds_but_cannot_add(void *expected)
{
    if (geteuid() == 0 && setuid(NOBODY) != 0)
        return false;
    tn_disk_cache cache = open_in(getenv("HOME"));
    add(&cache, 1);
    return find(&cache) == *(int *)expected;
}

static void a_read_only_home_is_still_read(void **state)
{
    (void)state;
    assert_int_equal(chmod(scratch_folder, 0711), 0);
    assert_int_equal(mkdir(scratch_path("bare"), 0555), 0);
    setenv("HOME", scratch_path("bare"), 1);
    assert_true(holds_in_a_child(finds_but_cannot_add, &(int){MISSING}));

    /* As in an image that was built with a full cache. */
    tn_disk_cache cache = open_in(scratch_path("image"));
    add(&cache, 0);
    const char *paths[] = {
        scratch_path("image"), scratch_path("image/.cache"),  scratch_path("image/.cache/tenon"),
        cache.folder,          only_file(&cache, "*.kernel"), only_file(&cache, "*.module")};
    for (int i = 0; i < TN_COUNT_OF(paths); i++)
        assert_int_equal(chmod(paths[i], 0555), 0);
    bool holds = holds_in_a_child(finds_but_cannot_add, &(int){0});
    for (int i = 0; i < TN_COUNT_OF(paths); i++)
        assert_int_equal(chmod(paths[i], 0700), 0);
    assert_true(holds);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_its_user_can_see_into_it),
        cmocka_unit_test(a_folder_that_others_can_write_is_not_used),
        cmocka_unit_test(an_entry_that_others_could_have_made_is_not_used),
        cmocka_unit_test(a_damaged_entry_is_missing_until_it_is_added_again),
        cmocka_unit_test(concurrent_writers_never_show_half_an_entry),
        cmocka_unit_test(a_read_only_home_is_still_read),
    };
    return cmocka_run_group_tests(tests, set_up, remove_scratch);
}
