/* /proc/self/cgroup names this process's group in each hierarchy, and /proc/self/mountinfo says which part of
 * a hierarchy is mounted where. Version 1 has a hierarchy for the "cpu" controller, and version 2 one for
 * all. A system may mount both. */
#include "base/quota.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"

#define NO_QUOTA INT_MAX

#define LINE_BYTES PATH_MAX

typedef struct mount {
    int version;
    const char *top;   /* the group that is mounted */
    const char *place; /* the folder in which it appears */
} mount;

/* ---- Reading ---- */

static FILE *open_in(const char *folder, const char *name)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

/* Gives it without its newline. A line that does not fit, such as an overlay's list of layers, is skipped. */
static bool read_line(FILE *file, char line[LINE_BYTES])
{
    for (bool is_whole = true; fgets(line, LINE_BYTES, file);) {
        size_t length = strcspn(line, "\n");
        bool ends = line[length] == '\n' || feof(file);
        line[length] = '\0';
        if (is_whole && ends)
            return true;
        is_whole = ends;
    }
    return false;
}

/* The number that is word `index` of a file, or 0 if there is none. */
static int64_t read_number(const char *folder, const char *name, int index)
{
    char words[2][24] = {"", ""};
    FILE *file = open_in(folder, name);
    if (!file)
        return 0;
    bool found = fscanf(file, "%23s %23s", words[0], words[1]) > index;
    fclose(file);
    return found ? strtoll(words[index], NULL, 10) : 0;
}

static bool lists_cpu(char *controllers)
{
    while (controllers) {
        if (strcmp(strsep(&controllers, ","), "cpu") == 0)
            return true;
    }
    return false;
}

/* In place. The kernel writes a space, for one, as \040. */
static const char *unescape(char *path)
{
    char *to = path;
    for (const char *from = path; *from; to++) {
        bool is_escape = *from == '\\' && strspn(from + 1, "01234567") >= 3;
        *to = (char)(is_escape ? (from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0') : *from);
        from += is_escape ? 4 : 1;
    }
    *to = '\0';
    return path;
}

/* A line is "id parent device top place options [tags] - type source controllers". False unless it mounts a
 * hierarchy that can have quotas. */
static bool parse_mount(char *line, mount *out_mount)
{
    char *tail = strstr(line, " - ");
    if (!tail)
        return false;
    *tail = '\0';
    tail += 3;
    for (int skipped = 0; skipped < 3; skipped++)
        strsep(&line, " ");
    char *top = strsep(&line, " "), *place = strsep(&line, " "), *type = strsep(&tail, " ");
    strsep(&tail, " ");
    int version = strcmp(type, "cgroup2") == 0 ? 2 : strcmp(type, "cgroup") == 0 && lists_cpu(tail) ? 1 : 0;
    if (!place || !version)
        return false;
    *out_mount = (mount){version, unescape(top), unescape(place)};
    return true;
}

/* A line is "id:controllers:group", and version 2's has no controllers. NULL if there is no such group. */
static const char *find_group(const char *root, int version, char line[LINE_BYTES])
{
    const char *group = NULL;
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return NULL;
    while (!group && read_line(file, line)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (rest && (version == 2 ? !*controllers : lists_cpu(controllers)))
            group = rest;
    }
    fclose(file);
    return group;
}

/* ---- Quotas ---- */

/* Where there is no limit, version 1 says -1 and version 2 says "max". */
static int64_t quota_of_group(const char *folder, int version)
{
    int64_t time = read_number(folder, version == 1 ? "cpu.cfs_quota_us" : "cpu.max", 0);
    if (time <= 0)
        return NO_QUOTA;
    int64_t period =
        version == 1 ? read_number(folder, "cpu.cfs_period_us", 0) : read_number(folder, "cpu.max", 1);
    return period > 0 ? (time - 1) / period + 1 : NO_QUOTA;
}

/* What follows `top` in `path`, or NULL if the path is not that folder or one within it. */
static const char *path_below(const char *top, const char *path)
{
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    return strncmp(path, top, length) == 0 && (path[length] == '/' || !path[length]) ? path + length : NULL;
}

static int64_t quota_in_mount(const char *root, const mount *mounted)
{
    char line[LINE_BYTES], folder[PATH_MAX];
    const char *group = find_group(root, mounted->version, line);
    const char *below = group ? path_below(mounted->top, group) : NULL;
    /* A group outside the process's namespace is named "/../group". */
    if (!below || path_below("/..", below) ||
        snprintf(folder, sizeof folder, "%s%s%s", root, mounted->place, below) >= PATH_MAX)
        return NO_QUOTA;

    int64_t cores = quota_of_group(folder, mounted->version);
    for (char *groups = folder + strlen(folder) - strlen(below), *slash; (slash = strrchr(groups, '/'));) {
        *slash = '\0';
        cores = tn_min(cores, quota_of_group(folder, mounted->version));
    }
    return cores;
}

int tn_quota_cores(const char *root)
{
    int64_t cores = NO_QUOTA;
    FILE *mounts = open_in(root, "proc/self/mountinfo");
    if (!mounts)
        return NO_QUOTA;
    for (char line[LINE_BYTES]; read_line(mounts, line);) {
        mount mounted;
        if (parse_mount(line, &mounted))
            cores = tn_min(cores, quota_in_mount(root, &mounted));
    }
    fclose(mounts);
    return (int)cores;
}
