/*     faults [--quick] [--spare-host] DEVICE FILE...
 *
 * Fails every operation of every scenario on each model, or on each .npy, .npz or .pb file. Prints the
 * scenarios that each file suits to their end, and then the count of faults by kind.
 *
 * An operation fails alone, and then with all later ones of its call; with --quick, in only one of the two
 * ways. With --spare-host, only the GPU's operations fail. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "faults.h"

static bool is_quick;
static int64_t fault_counts[FAULT_KIND_COUNT];

/* Returns whether the scenario gets to its end. */
static bool fail_each_operation(const scenario *played)
{
    play_scenario(played, NULL);
    bool is_whole = call_error.status == TENON_OK;
    /* Only now is a GPU's cache of kernels full, and the count what it will be from here on. */
    int64_t count = play_scenario(played, &(fault){.position = -1});
    for (int64_t turn = 0; turn < 2 * count; turn++) {
        fault planned = {.position = turn / 2, .lasts = turn % 2};
        if (is_quick && planned.lasts != planned.position % 2)
            continue;
        play_scenario(played, &planned);
        fault_counts[planned.kind] += planned.operation != NULL;
    }
    return is_whole;
}

static bool is_tensor_file(const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot && (strcmp(dot, ".npy") == 0 || strcmp(dot, ".npz") == 0 || strcmp(dot, ".pb") == 0);
}

static void try_file(const char *start, const char *name)
{
    static char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", *name == '/' ? "" : start, name + (*name == '/'));
    subject_path = path;
    printf("%s:", name);
    for (const scenario *each = is_tensor_file(name) ? tensor_scenarios : model_scenarios; each->name;
         each++) {
        if (fail_each_operation(each))
            printf(" %s;", each->name);
        else if (getenv("TENON_FUZZ_VERBOSE"))
            fprintf(stderr, "%s: %s\n", each->name, call_error.message);
    }
    printf("\n");
    fflush(stdout);
}

int main(int count, char **words)
{
    /* Saving waits for the disk, so memory is the better place. */
    char start[PATH_MAX], folder[64];
    snprintf(folder, sizeof folder, "%s/tenon-faults-XXXXXX", access("/dev/shm", W_OK) ? "/tmp" : "/dev/shm");
    int next = 1;
    next += is_quick = next < count && strcmp(words[next], "--quick") == 0;
    next += fault_spares_host = next < count && strcmp(words[next], "--spare-host") == 0;
    if (count < next + 2) {
        fprintf(stderr, "usage: %s [--quick] [--spare-host] DEVICE FILE...\n", words[0]);
        return 2;
    }
    if (!getcwd(start, sizeof start) || !mkdtemp(folder) || chdir(folder) != 0) {
        perror(folder);
        return 2;
    }
    subject_device = words[next];
    for (int i = next + 1; i < count; i++)
        try_file(start, words[i]);
    printf("faults: %" PRId64 " host memory, %" PRId64 " threads, %" PRId64 " files, %" PRId64
           " device memory\n",
           fault_counts[HOST_MEMORY], fault_counts[THREADS], fault_counts[FILES],
           fault_counts[DEVICE_MEMORY]);
    return rmdir(folder) != 0;
}
