/* Runs a target without libFuzzer, on the same inputs every time:
 *
 *     fuzz_NAME FOLDER COUNT     COUNT changed copies of the seeds in the folder, and a sample of those
 *     fuzz_NAME FILE             that one input
 *
 * Each input is first written to NAME.last, so the one that stops the process is left there. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fuzz.h"

enum { ROOM = 1 << 18, CHANGED_COPIES = 7, LONGEST_SECONDS = 60 };

static uint8_t input_room[ROOM], donor_room[ROOM];

static fuzz_bytes read_file(const char *folder, const char *name, uint8_t *room)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s", folder, name);
    FILE *file = fopen(path, "rb");
    if (!file) {
        perror(path);
        exit(2);
    }
    size_t size = fread(room, 1, ROOM, file);
    fclose(file);
    return (fuzz_bytes){room, size, ROOM};
}

/* A copy of the exact size lets the sanitizer see a read past its end. The alarm ends a hang. */
static void try_input(fuzz_bytes input)
{
    uint8_t *copy = malloc(input.size ? input.size : 1);
    alarm(LONGEST_SECONDS);
    LLVMFuzzerTestOneInput(memcpy(copy, input.bytes, input.size), input.size);
    free(copy);
}

static int is_seed(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static int run_round(const char *given_folder, size_t count)
{
    char folder[PATH_MAX / 2], last_path[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/", given_folder);
    snprintf(last_path, sizeof last_path, "%s.last", program_invocation_short_name);
    struct dirent **seeds;
    int seed_count = scandir(folder, &seeds, is_seed, alphasort), last = creat(last_path, 0666);
    FUZZ_REQUIRE(seed_count > 0 && last >= 0);
    size_t unchanged = 0, unchanged_accepted = 0;
    for (size_t turn = 0; turn < count; turn++) {
        /* A prime stride spreads a short round over all the seeds. */
        size_t which = turn * 7919 % (size_t)seed_count, accepted_before = fuzz_accepted;
        fuzz_bytes input = read_file(folder, seeds[which]->d_name, input_room);
        fuzz_bytes donor = read_file(folder, seeds[(which + turn) % (size_t)seed_count]->d_name, donor_room);
        bool is_changed = turn % (CHANGED_COPIES + 1) != 0;
        if (is_changed)
            fuzz_mutate(&input, donor.bytes, donor.size, turn);
        FUZZ_REQUIRE(pwrite(last, input.bytes, input.size, 0) >= 0 &&
                     ftruncate(last, (off_t)input.size) == 0);
        try_input(input);
        unchanged += !is_changed;
        unchanged_accepted += !is_changed && fuzz_accepted > accepted_before;
    }
    printf("%zu inputs from %d seeds; %zu got through every stage, as did %zu of the %zu unchanged ones\n",
           count, seed_count, fuzz_accepted, unchanged_accepted, unchanged);
    FUZZ_REQUIRE(2 * unchanged_accepted > unchanged);
    while (seed_count)
        free(seeds[--seed_count]);
    free((void *)seeds);
    return close(last) || unlink(last_path);
}

int main(int count, char **words)
{
    if (count == 3)
        return run_round(words[1], strtoull(words[2], NULL, 10));
    if (count != 2) {
        fprintf(stderr, "usage: %s FOLDER COUNT, or %s FILE\n", words[0], words[0]);
        return 2;
    }
    try_input(read_file("", words[1], input_room));
    return 0;
}
