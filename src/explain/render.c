/* A report as plain text, and as a page. */
#include "explain/render.h"

#include <string.h>

#include "base/characters.h"
#include "runtime/options.h"

/* ---- Text ---- */

/* One line, in which nothing from the model can move the cursor or start another. */
TN_PRINTF(2) static void say(tn_text *text, const char *format, ...)
{
    tn_text line = {.arena = text->arena};
    va_list arguments;
    va_start(arguments, format);
    tn_print_list(&line, format, arguments);
    va_end(arguments);
    for (const char *rest = tn_text_string(&line); *rest;) {
        size_t plain = tn_count_harmless(rest, "");
        tn_print(text, "%.*s", (int)plain, rest);
        rest += plain;
        if (*rest)
            tn_print(text, "\\x%02x", (unsigned char)*rest++);
    }
    tn_print(text, "\n");
}

static void heading(tn_text *text, size_t index, const char *title)
{
    if (index == 0)
        tn_print(text, "\n%s:\n", title);
}

static const char *node_label(tn_text *text, const tenon_report *report, int32_t index)
{
    return index < 0 ? "the model's interface"
                     : tn_format(text->arena, "\"%s\" (%s)", report->nodes[index]->name,
                                 report->nodes[index]->op_type);
}

static void say_why(tn_text *text, const tenon_report *report, int32_t index)
{
    say(text, "  %s: %s", node_label(text, report, index), report->nodes[index]->reason);
    if (*report->nodes[index]->remedy)
        say(text, "    Remedy: %s", report->nodes[index]->remedy);
}

/* Undecided nodes come in chains, so only their first few are worth a line here. */
static void say_placed(tn_text *text, const tenon_report *report, tenon_placement placement,
                       const char *title, size_t most)
{
    size_t found = 0;
    for (size_t i = 0; i < report->node_count; i++) {
        if (report->nodes[i]->placement != placement || found++ >= most)
            continue;
        heading(text, found - 1, title);
        say_why(text, report, (int32_t)i);
    }
    if (found > most)
        say(text, "  and %zu more", found - most);
}

static void say_values(tn_text *text, const char *title, const tenon_report_value *const *values,
                       size_t count)
{
    for (size_t i = 0; i < count; i++) {
        heading(text, i, title);
        say(text, "  %s: %s", values[i]->name, *values[i]->type ? values[i]->type : "unknown");
    }
}

static void print_brief(tn_text *text, const tenon_report *report)
{
    enum { MOST_UNDECIDED = 3 };
    say(text, "%s", report->summary);
    for (size_t i = 0; i < report->refusal_count; i++) {
        heading(text, i, "Refusals");
        if (report->refusals[i]->node >= 0)
            say_why(text, report, report->refusals[i]->node);
        else
            say(text, "  %s", report->refusals[i]->message);
    }
    say_placed(text, report, TENON_UNDECIDED, "Undecided", MOST_UNDECIDED);
    say_placed(text, report, TENON_ON_HOST, "On the host", SIZE_MAX);
    for (size_t i = 0; i < report->copy_count; i++) {
        const tenon_report_copy *copy = report->copies[i];
        heading(text, i, "Copies between host and device");
        say(text, "  %s to the %s for %s, since %s", copy->type,
            copy->to == TENON_MEMORY_HOST ? "host" : "device", node_label(text, report, copy->node),
            copy->reason);
    }
    say_values(text, "Inputs", report->inputs, report->input_count);
    say_values(text, "Outputs", report->outputs, report->output_count);
    for (size_t i = 0; i < report->requirement_count; i++) {
        const tenon_report_requirement *requirement = report->requirements[i];
        heading(text, i, "Requirements");
        say(text, "  %s, for %s: %s", requirement->relation, node_label(text, report, requirement->node),
            requirement->demand);
    }
    for (size_t i = 0; i < report->assumption_count; i++) {
        heading(text, i, "Assumptions");
        say(text, "  %s", report->assumptions[i]);
    }
}

static void say_node(tn_text *text, const tenon_report *report, size_t index)
{
    static const char *const placements[] = {"unused", "folded",  "fused",    "control",
                                             "host",   "REFUSED", "undecided"};
    const tenon_report_node *node = report->nodes[index];
    tn_text details = {.arena = text->arena};
    int depth = 0;
    for (int32_t outer = node->parent; outer >= 0; outer = report->nodes[outer]->parent)
        depth++;
    for (size_t i = 0, known = 0; i < node->output_count; i++) {
        if (*node->outputs[i]->type)
            tn_print(&details, "%s%s", known++ ? ", " : " -> ", node->outputs[i]->type);
    }
    for (size_t i = 0; i < node->step_count; i++)
        tn_print(&details, "%s%d",
                 i                      ? ", "
                 : node->step_count > 1 ? " in steps "
                                        : " in step ",
                 (int)report->steps[node->steps[i]]->number);
    say(text, "  %-9s %*s%s%s%s%s", placements[node->placement], 2 * depth, "",
        node_label(text, report, (int32_t)index), tn_text_string(&details), *node->reason ? ": " : "",
        node->reason);
}

static void print_whole(tn_text *text, const tenon_report *report)
{
    print_brief(text, report);
    for (size_t i = 0; i < report->step_count; i++) {
        const tenon_report_step *step = report->steps[i];
        heading(text, i, "Steps");
        say(text, "  %4d %s: %zu node%s", (int)step->number, step->summary, step->node_count,
            step->node_count == 1 ? "" : "s");
    }
    for (size_t i = 0; i < report->node_count; i++) {
        heading(text, i, "Nodes");
        say_node(text, report, i);
    }
}

/* ---- The page, which draws the JSON ---- */

static void print_page(tn_text *text, const tenon_report *report)
{
    static const char marker[] = "@REPORT@";
    static const char page[] = {
#include "explain/page.html.inc"
    };
    const char *place = strstr(page, marker);
    tn_print(text, "%.*s", (int)(place - page), page);
    tn_print_report_json(text, report);
    tn_print(text, "%s", place + strlen(marker));
}

typedef struct rendering {
    const tenon_report *report;
    void (*print)(tn_text *text, const tenon_report *report);
    tn_text text;
} rendering;

static void render(void *argument)
{
    rendering *job = argument;
    job->print(&job->text, job->report);
}

tenon_status tenon_report_text(const tenon_report *report, const char *format, char **out_text,
                               tenon_error *error)
{
    if (out_text)
        *out_text = NULL;
    if (!report || !format || !out_text)
        return tn_null_argument(error, __func__);
    tn_arena arena = {0};
    rendering job = {report, .text = {.arena = &arena}};
    job.print = strcmp(format, "text") == 0    ? print_whole
                : strcmp(format, "brief") == 0 ? print_brief
                : strcmp(format, "json") == 0  ? tn_print_report_json
                : strcmp(format, "html") == 0  ? print_page
                                               : NULL;
    if (!job.print)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "there is no format \"%.100s\"; choose \"text\", \"brief\", \"json\" or \"html\"",
                        format);
    tenon_status status = tn_try(&arena, render, &job, error);
    if (status == TENON_OK)
        status = tn_export_text(&job.text, out_text, error);
    tn_arena_free(&arena);
    return status;
}
