/* A report as JSON, member for field. */
#include <inttypes.h>

#include "base/characters.h"
#include "explain/render.h"

static void print_string(tn_text *text, const char *foreign)
{
    tn_print(text, "\"");
    while (*foreign) {
        size_t plain = tn_count_harmless(foreign, "\"\\<>&");
        tn_print(text, "%.*s", (int)plain, foreign);
        foreign += plain;
        if (!*foreign)
            break;
        uint32_t code;
        int length = tn_decode_character(foreign, &code);
        tn_print(text, "\\u%04" PRIx32, length ? code : TN_REPLACEMENT_CHARACTER);
        foreign += length ? length : 1;
    }
    tn_print(text, "\"");
}

/* Starts a member, or with no key an item. */
static void begin(tn_text *text, const char *key)
{
    char last = text->bytes[text->length - 1];
    tn_print(text, last == '{' || last == '[' ? "" : ", ");
    if (key)
        tn_print(text, "\"%s\": ", key);
}

static void start(tn_text *text, const char *key, char bracket)
{
    begin(text, key);
    tn_print(text, "%c", bracket);
}

static void add_text(tn_text *text, const char *key, const char *value)
{
    begin(text, key);
    print_string(text, value);
}

/* -1 stands for none. */
static void add_number(tn_text *text, const char *key, int32_t value)
{
    begin(text, key);
    tn_print(text, value < 0 ? "null" : "%" PRId32, value);
}

static void add_numbers(tn_text *text, const char *key, const int32_t *values, size_t count)
{
    start(text, key, '[');
    for (size_t i = 0; i < count; i++)
        add_number(text, NULL, values[i]);
    tn_print(text, "]");
}

static void add_texts(tn_text *text, const char *key, const char *const *values, size_t count)
{
    start(text, key, '[');
    for (size_t i = 0; i < count; i++)
        add_text(text, NULL, values[i]);
    tn_print(text, "]");
}

/* An array of objects, whose members `write` gives. */
#define ADD_OBJECTS(text, key, items, count, write) \
    do {                                            \
        start(text, key, '[');                      \
        for (size_t i_ = 0; i_ < (count); i_++) {   \
            start(text, NULL, '{');                 \
            write(text, (items)[i_]);               \
            tn_print(text, "}");                    \
        }                                           \
        tn_print(text, "]");                        \
    } while (0)

static void write_value(tn_text *text, const tenon_report_value *value)
{
    add_text(text, "name", value->name);
    add_text(text, "type", value->type);
}

static void write_node(tn_text *text, const tenon_report_node *node)
{
    static const char *const placements[] = {"unused", "folded",  "fused",    "control",
                                             "host",   "refused", "undecided"};
    add_text(text, "name", node->name);
    add_text(text, "op_type", node->op_type);
    add_text(text, "domain", node->domain);
    add_number(text, "opset", node->opset);
    add_number(text, "parent", node->parent);
    add_text(text, "placement", placements[node->placement]);
    add_text(text, "reason", node->reason);
    add_text(text, "remedy", node->remedy);
    add_texts(text, "inputs", node->inputs, node->input_count);
    ADD_OBJECTS(text, "outputs", node->outputs, node->output_count, write_value);
    add_numbers(text, "steps", node->steps, node->step_count);
}

static void write_step(tn_text *text, const tenon_report_step *step)
{
    add_number(text, "number", step->number);
    add_text(text, "kind", step->kind);
    add_text(text, "summary", step->summary);
    add_numbers(text, "nodes", step->nodes, step->node_count);
}

static void write_refusal(tn_text *text, const tenon_report_refusal *refusal)
{
    add_number(text, "node", refusal->node);
    add_text(text, "status", tenon_status_name(refusal->status));
    add_text(text, "message", refusal->message);
}

static void write_requirement(tn_text *text, const tenon_report_requirement *requirement)
{
    add_number(text, "node", requirement->node);
    add_text(text, "relation", requirement->relation);
    add_text(text, "demand", requirement->demand);
}

static void write_copy(tn_text *text, const tenon_report_copy *copy)
{
    add_number(text, "node", copy->node);
    add_text(text, "to", copy->to == TENON_MEMORY_HOST ? "host" : "device");
    add_text(text, "type", copy->type);
    add_text(text, "reason", copy->reason);
}

void tn_print_report_json(tn_text *text, const tenon_report *report)
{
    static const char *const verdicts[] = {"runs", "cannot_run", "may_run"};
    tn_print(text, "{");
    add_text(text, "verdict", verdicts[report->verdict]);
    add_text(text, "summary", report->summary);
    add_text(text, "device", report->device);
    ADD_OBJECTS(text, "refusals", report->refusals, report->refusal_count, write_refusal);
    ADD_OBJECTS(text, "inputs", report->inputs, report->input_count, write_value);
    ADD_OBJECTS(text, "outputs", report->outputs, report->output_count, write_value);
    ADD_OBJECTS(text, "requirements", report->requirements, report->requirement_count, write_requirement);
    add_texts(text, "assumptions", report->assumptions, report->assumption_count);
    ADD_OBJECTS(text, "copies", report->copies, report->copy_count, write_copy);
    ADD_OBJECTS(text, "steps", report->steps, report->step_count, write_step);
    ADD_OBJECTS(text, "nodes", report->nodes, report->node_count, write_node);
    tn_print(text, "}");
}
