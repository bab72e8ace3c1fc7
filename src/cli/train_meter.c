/* The progress of `tenon train`, on standard error. It prints only numbers, so nothing needs escaping, and it
 * allocates nothing, since a run may take millions of steps. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "train.h"

#define BAR_SECONDS 0.1
#define LINE_SECONDS 30
#define LEAST_LINES 10
#define WIDEST_BAR 30
#define NARROWEST_BAR 5
#define CLEAR_LINE "\r\033[K"

cli_meter cli_start_meter(const tenon_progress *progress, int64_t last_step, int64_t batches_per_epoch)
{
    const char *terminal = getenv("TERM");
    return (cli_meter){.is_terminal = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0),
                       .first_step = progress->steps + 1,
                       .last_step = last_step,
                       .batches_per_epoch = batches_per_epoch};
}

/* The first step also compiles, so the pace is that of the later ones. */
static void write_time_left(const cli_meter *meter, int64_t step, double now, char *text, size_t size)
{
    double seconds = (now - meter->first_time) * (double)(meter->last_step - step);
    seconds = step > meter->first_step ? seconds / (double)(step - meter->first_step) : -1;
    long whole = seconds < 1e9 ? (long)(seconds + 0.5) : -1;
    if (seconds < 0 || whole < 0)
        snprintf(text, size, "?");
    else if (whole < 3600)
        snprintf(text, size, "%ld:%02ld", whole / 60, whole % 60);
    else
        snprintf(text, size, "%ld:%02ld:%02ld", whole / 3600, whole / 60 % 60, whole % 60);
}

/* A line that wrapped could not be drawn over. */
static void draw_bar(const char *facts, double share)
{
    struct winsize window = {0};
    int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col - 1 : 79;
    int width = columns - (int)strlen(facts) - (int)strlen("[] ");
    width = width < WIDEST_BAR ? width : WIDEST_BAR;
    char bar[WIDEST_BAR + 1] = "";
    for (int i = 0; i < width; i++)
        bar[i] = i < (int)(share * width) ? '#' : '.';
    if (width >= NARROWEST_BAR)
        fprintf(stderr, "\r[%s] %s\033[K", bar, facts);
    else
        fprintf(stderr, "\r%.*s\033[K", columns, facts);
}

static bool is_due(const cli_meter *meter, int64_t step, double now)
{
    if (step == meter->first_step || step == meter->last_step)
        return true;
    if (meter->is_terminal)
        return !meter->is_drawn || now - meter->shown_time >= BAR_SECONDS;
    return step % ((meter->last_step - 1) / LEAST_LINES + 1) == 0 || now - meter->shown_time >= LINE_SECONDS;
}

void cli_show_step(cli_meter *meter, const tenon_progress *progress, double loss)
{
    double now = cli_seconds();
    int64_t step = progress->steps;
    if (step == meter->first_step)
        meter->first_time = now;
    meter->loss_sum += loss;
    meter->loss_count++;
    if (!is_due(meter, step, now))
        return;

    char left[64], facts[256];
    write_time_left(meter, step, now, left, sizeof left);
    snprintf(facts, sizeof facts, "step %" PRId64 "/%" PRId64 ", epoch %" PRId64 ", loss %.4g, %s left", step,
             meter->last_step, (progress->batches - 1) / meter->batches_per_epoch + 1,
             meter->loss_sum / (double)meter->loss_count, left);
    if (meter->is_terminal)
        draw_bar(facts, (double)step / (double)meter->last_step);
    else
        fprintf(stderr, "%s\n", facts);
    meter->is_drawn = meter->is_terminal;
    meter->shown_time = now;
    meter->loss_sum = 0;
    meter->loss_count = 0;
}

void cli_clear_meter(cli_meter *meter)
{
    if (meter->is_drawn)
        fputs(CLEAR_LINE, stderr);
    meter->is_drawn = false;
}
