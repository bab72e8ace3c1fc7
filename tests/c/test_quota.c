/* Containers' quotas, read from a folder that is laid out like the system's /proc and /sys. */
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/quota.h"
#include "testing.h"

#define OTHER_MOUNT "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
#define VERSION_2_MOUNT "30 22 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

static char root[32];

static int make_root(void **state)
{
    (void)state;
    strcpy(root, "/tmp/tenon-quota-XXXXXX");
    return mkdtemp(root) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int remove_root(void **state)
{
    (void)state;
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

static void describe(const char *mounts, const char *groups)
{
    put("proc/self/mountinfo", mounts);
    put("proc/self/cgroup", groups);
}

static void a_quota_is_rounded_up_and_nonsense_is_no_quota(void **state)
{
    (void)state;
    const struct {
        const char *text;
        int cores;
    } cases[] = {{"200000 100000\n", 2},    {"150000 100000\n", 2},
                 {"1000 100000\n", 1},      {"400000 50000", 8},
                 {"max 100000\n", INT_MAX}, {"", INT_MAX},
                 {"200000\n", INT_MAX},     {"200000 0\n", INT_MAX},
                 {"-5 -1\n", INT_MAX},      {"99999999999999999999 1\n", INT_MAX}};
    assert_int_equal(tn_quota_cores(root), INT_MAX);
    describe(OTHER_MOUNT VERSION_2_MOUNT, "0::/\n");
    assert_int_equal(tn_quota_cores(root), INT_MAX);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        put("cg/cpu.max", cases[i].text);
        assert_int_equal(tn_quota_cores(root), cases[i].cores);
    }
}

static void the_tightest_of_nested_groups_counts(void **state)
{
    (void)state;
    describe(VERSION_2_MOUNT, "0::/pods/pod:1/app\n");
    put("cpu.max", "100000 100000\n");
    put("cg/pods/other/cpu.max", "100000 100000\n");
    put("cg/pods/cpu.max", "600000 100000\n");
    assert_int_equal(tn_quota_cores(root), 6);
    put("cg/pods/pod:1/app/cpu.max", "800000 100000\n");
    assert_int_equal(tn_quota_cores(root), 6);
    put("cg/pods/pod:1/cpu.max", "400000 100000\n");
    assert_int_equal(tn_quota_cores(root), 4);
    put("cg/pods/pod:1/app/cpu.max", "300000 100000\n");
    assert_int_equal(tn_quota_cores(root), 3);
}

static void version_1_has_it_in_the_cpu_controller(void **state)
{
    (void)state;
    describe(VERSION_2_MOUNT "31 22 0:27 / /sets rw - cgroup cgroup rw,cpuset\n"
                             "32 22 0:28 / /both rw shared:7 master:2 - cgroup cgroup rw,cpuacct,cpu\n",
             "5:cpuset:/elsewhere\n4:cpu,cpuacct:/jobs/one\n0::/\n");
    put("sets/cpu.cfs_quota_us", "100000\n");
    put("sets/cpu.cfs_period_us", "100000\n");
    put("both/jobs/one/cpu.cfs_quota_us", "-1\n");
    put("both/jobs/one/cpu.cfs_period_us", "100000\n");
    assert_int_equal(tn_quota_cores(root), INT_MAX);
    put("both/jobs/cpu.cfs_quota_us", "125000\n");
    put("both/jobs/cpu.cfs_period_us", "50000\n");
    assert_int_equal(tn_quota_cores(root), 3);
}

/* As a container sees it that has no namespace of groups. */
static void a_mount_may_show_part_of_the_hierarchy(void **state)
{
    (void)state;
    const char *mounts = "30 22 0:26 /box\\0401 /my\\040groups ro - cgroup2 none rw\n";
    put("my groups/cpu.max", "500000 100000\n");
    put("my groups/inner/cpu.max", "200000 100000\n");
    describe(mounts, "0::/box 1\n");
    assert_int_equal(tn_quota_cores(root), 5);
    describe(mounts, "0::/box 1/inner\n");
    assert_int_equal(tn_quota_cores(root), 2);
    describe(mounts, "0::/box 12\n");
    assert_int_equal(tn_quota_cores(root), INT_MAX);
}

static void a_group_outside_the_namespace_has_none_of_its_quota(void **state)
{
    (void)state;
    describe(VERSION_2_MOUNT, "0::/../other\n");
    put("cg/cpu.max", "200000 100000\n");
    assert_int_equal(tn_quota_cores(root), INT_MAX);
}

static void long_and_broken_lines_are_passed_over(void **state)
{
    (void)state;
    char mounts[4 * PATH_MAX];
    snprintf(mounts, sizeof mounts,
             "1 0 0:1 / / rw - overlay overlay lowerdir=%0*d\n\n - \n - cgroup2\n1 - cgroup\n%s",
             3 * PATH_MAX, 0, VERSION_2_MOUNT);
    describe(mounts, "\n7\n7:\n0::/");
    put("cg/cpu.max", "200000 100000\n");
    assert_int_equal(tn_quota_cores(root), 2);
}

#define IN_A_FOLDER(test) cmocka_unit_test_setup_teardown(test, make_root, remove_root)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_A_FOLDER(a_quota_is_rounded_up_and_nonsense_is_no_quota),
        IN_A_FOLDER(the_tightest_of_nested_groups_counts),
        IN_A_FOLDER(version_1_has_it_in_the_cpu_controller),
        IN_A_FOLDER(a_mount_may_show_part_of_the_hierarchy),
        IN_A_FOLDER(a_group_outside_the_namespace_has_none_of_its_quota),
        IN_A_FOLDER(long_and_broken_lines_are_passed_over),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
