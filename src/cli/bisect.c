/* `tenon verify --bisect`: finds the node at which a run goes wrong, and the pass that is to blame.
 *
 * Asking for a value keeps it from being fused away, which may hide the very fault. So the search cuts the
 * list of nodes in two, and asks only for the values that cross the cut: whatever spoils an output is among
 * them, and all before it is compiled as usual. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

typedef struct value {
    const char *name;
    size_t maker, last_reader; /* among the report's nodes */
    const tenon_tensor *reference;
} value;

typedef struct search {
    const cli_arguments *arguments;
    cli_tensors inputs;
    const cli_bounds *bounds;
    tenon_report *report;
    tenon_model *model; /* with every value as an output */
    value *values;      /* by name */
    size_t count;
} search;

/* ---- The values of the main graph ---- */

static int compare_values(const void *left, const void *right)
{
    return strcmp(((const value *)left)->name, ((const value *)right)->name);
}

static value *find_value(const search *s, const char *name)
{
    return bsearch(&(value){name}, s->values, s->count, sizeof(value), compare_values);
}

/* What a subgraph reads, its node does. */
static size_t outermost(const tenon_report *report, size_t node)
{
    while (report->nodes[node]->parent >= 0)
        node = (size_t)report->nodes[node]->parent;
    return node;
}

/* The type of a container is a phrase, and that of a tensor ends in its shape. */
static bool is_tensor(const tenon_report_value *output)
{
    const char *shape = strchr(output->type, '[');
    return shape && !memchr(output->type, ' ', (size_t)(shape - output->type));
}

static void list_values(search *s)
{
    const tenon_report *report = s->report;
    size_t most = 0;
    for (size_t n = 0; n < report->node_count; n++)
        most += report->nodes[n]->output_count;
    s->values = CLI_NEW(value, most);
    for (size_t n = 0; n < report->node_count; n++) {
        for (size_t i = 0; report->nodes[n]->parent < 0 && i < report->nodes[n]->output_count; i++) {
            if (is_tensor(report->nodes[n]->outputs[i]))
                s->values[s->count++] = (value){report->nodes[n]->outputs[i]->name, n, n};
        }
    }
    qsort(s->values, s->count, sizeof(value), compare_values);
}

/* Has only the nodes that lead to `target` count as readers. */
static void find_readers(const search *s, value *target)
{
    const tenon_report *report = s->report;
    bool *leads = CLI_NEW(bool, report->node_count);
    leads[target->maker] = true;
    target->last_reader = report->node_count;
    for (size_t n = report->node_count; n-- > 0;) {
        size_t reader = outermost(report, n);
        /* Containers are not followed, so whatever makes one may lead there, and what goes into one crosses
         * every later cut. */
        bool fills_container = false;
        for (size_t i = 0; reader < target->maker && i < report->nodes[reader]->output_count; i++)
            fills_container |=
                *report->nodes[reader]->outputs[i]->type && !is_tensor(report->nodes[reader]->outputs[i]);
        leads[reader] |= fills_container;
        size_t needed_until = fills_container ? target->maker : reader;
        for (size_t i = 0; leads[reader] && i < report->nodes[n]->input_count; i++) {
            value *read = find_value(s, report->nodes[n]->inputs[i]);
            if (read && read->last_reader < needed_until)
                read->last_reader = needed_until;
            if (read)
                leads[read->maker] = true;
        }
    }
}

static cli_tensors run_reference(search *s, tenon_model *model)
{
    const char **names = CLI_NEW(const char *, s->count + 1);
    cli_tensors all = {CLI_NEW(tenon_tensor, s->count), s->count};
    for (size_t i = 0; i < s->count; i++) {
        all.items[i].name = names[i] = s->values[i].name;
        s->values[i].reference = &all.items[i];
    }
    tenon_error error;
    cli_check(tenon_model_add_outputs(model, names, &s->model, &error), &error);
    cli_session reference = cli_open_session(s->model, &(cli_arguments){.device = "reference"});
    cli_run_session(&reference, s->inputs, all);
    cli_close_session(&reference);
    return all;
}

/* ---- A value that leaves the reference's ---- */

/* How a value that crosses the cut after node `last` is wrong, or NULL if none is. */
static const char *probe(const search *s, const cli_session *session, size_t last)
{
    cli_tensors got = {CLI_NEW(tenon_tensor, s->count), 0};
    for (const value *v = s->values; v < s->values + s->count; v++) {
        if (v->maker <= last && v->last_reader > last)
            got.items[got.count++].name = v->name;
    }
    cli_run_session(session, s->inputs, got);
    const char *found = NULL;
    for (size_t i = 0; i < got.count && !found; i++) {
        const char *mismatch = cli_find_mismatch(&got.items[i], find_value(s, got.items[i].name)->reference,
                                                 s->bounds, &(double){0});
        found = mismatch ? cli_format("\"%s\": %s", got.items[i].name, mismatch) : NULL;
    }
    cli_free_tensors(got);
    return found;
}

static bool is_cured_by(const search *s, size_t last, const char *precision, const char *passes)
{
    cli_arguments changed = *s->arguments;
    changed.precision = precision;
    changed.disable = changed.disable ? cli_format("%s,%s", changed.disable, passes) : passes;
    cli_session session = cli_open_session(s->model, &changed);
    bool is_cured = !probe(s, &session, last);
    cli_close_session(&session);
    return is_cured;
}

/* Later passes are tried first, since turning off an early one also keeps them from finding their patterns.
 */
static const char *find_pass(const search *s, size_t last)
{
    static const char *const passes[] = {"winograd",
                                         "cudnn",
                                         "graphs",
                                         "fuse",
                                         "recognise",
                                         "simplify",
                                         "simplify,recognise,fuse,graphs,cudnn,winograd"};
    if (s->arguments->precision && is_cured_by(s, last, NULL, ""))
        return "precision";
    for (size_t i = 0; i < CLI_COUNT_OF(passes); i++) {
        if (is_cured_by(s, last, s->arguments->precision, passes[i]))
            return passes[i];
    }
    return NULL;
}

static void name_node(const search *s, size_t index, const char *finding)
{
    const tenon_report_node *node = s->report->nodes[index];
    cli_say("bisect: node \"%s\" (%s) %s", node->name, node->op_type, finding);
    cli_json_text("node", node->name);
    cli_json_text("op_type", node->op_type);
    cli_json_text("finding", finding);
}

/* Returns false if the device agrees with the reference on `target`. */
static bool find_divergence(const search *s, value *target)
{
    find_readers(s, target);
    cli_session session = cli_open_session(s->model, s->arguments);
    size_t low = 0, high = target->maker;
    const char *mismatch = probe(s, &session, high);
    while (mismatch && low < high) {
        size_t middle = low + (high - low) / 2;
        const char *earlier = probe(s, &session, middle);
        *(earlier ? &high : &low) = earlier ? middle : middle + 1;
        mismatch = earlier ? earlier : mismatch;
    }
    cli_close_session(&session);
    if (!mismatch)
        return false;
    name_node(s, high, cli_format("is the first to leave the reference, in %s", mismatch));
    const char *pass = find_pass(s, high);
    if (!pass)
        cli_say("bisect: it does so with every pass turned off, so the cause is the device's own kernel, or "
                "rounding");
    else if (strcmp(pass, "precision") == 0)
        cli_say("bisect: the cause is --precision %s: it agrees without that", s->arguments->precision);
    else
        cli_say("bisect: the pass responsible is %s: it agrees under --disable %s", pass, pass);
    cli_json_text("pass", pass ? pass : "device");
    return true;
}

/* ---- A value that is not finite in the reference either ---- */

typedef enum health { FINITE, INFINITE, NOT_A_NUMBER } health;

static health health_of(const tenon_tensor *tensor)
{
    health worst = FINITE;
    int64_t count = cli_is_float(tensor->dtype) ? cli_element_count(tensor->rank, tensor->shape) : 0;
    for (int64_t i = 0; i < count && worst != NOT_A_NUMBER; i++) {
        double element = cli_element(tensor, i);
        worst = isnan(element) ? NOT_A_NUMBER : isinf(element) ? INFINITE : worst;
    }
    return worst;
}

bool cli_is_finite(const tenon_tensor *tensor)
{
    return health_of(tensor) == FINITE;
}

/* The earliest value that the maker of `made` reads in this state, or NULL. */
static const value *find_source(const search *s, const value *made, health state)
{
    const value *earliest = NULL;
    for (size_t n = made->maker; n < s->report->node_count && outermost(s->report, n) == made->maker; n++) {
        for (size_t i = 0; i < s->report->nodes[n]->input_count; i++) {
            const value *read = find_value(s, s->report->nodes[n]->inputs[i]);
            if (read && read->maker < (earliest ? earliest : made)->maker &&
                health_of(read->reference) == state)
                earliest = read;
        }
    }
    return earliest;
}

/* Going backwards passes over the infinities that do no harm, such as those of a mask. */
static const value *trace_back(const search *s, const value *from, health state)
{
    for (const value *source; (source = find_source(s, from, state));)
        from = source;
    return from;
}

static bool find_first_not_finite(const search *s, const value *target)
{
    health state = health_of(target->reference);
    if (state == FINITE)
        return false;
    const value *first = trace_back(s, target, state);
    name_node(s, first->maker,
              cli_format("is the first to give %s, in \"%s\"", state == INFINITE ? "an infinity" : "NaN",
                         first->name));
    const value *infinite = find_source(s, first, INFINITE);
    if (infinite) {
        const tenon_report_node *node = s->report->nodes[trace_back(s, infinite, INFINITE)->maker];
        cli_say("bisect: it reads an infinity that comes from node \"%s\" (%s)", node->name, node->op_type);
        cli_json_text("infinity_from", node->name);
    }
    cli_say("bisect: the reference evaluator does the same, so the cause is the model or its inputs, and no "
            "pass");
    cli_json_word("pass", "null");
    return true;
}

void cli_bisect(tenon_model *model, const cli_arguments *arguments, cli_tensors inputs, const char *output,
                const cli_bounds *bounds)
{
    search s = {arguments, inputs, bounds};
    tenon_error error;
    cli_check(tenon_explain(model, "cpu", NULL, inputs.items, inputs.count, &s.report, &error), &error);
    list_values(&s);
    cli_tensors all = run_reference(&s, model);
    value *target = find_value(&s, output);
    cli_json_open("bisect", '{');
    if (!target)
        cli_say("bisect: \"%s\" is not a tensor that a node computes", output);
    else if (!find_divergence(&s, target) && !find_first_not_finite(&s, target))
        cli_say("bisect: \"%s\" by itself agrees with the reference evaluator, so no node is to blame",
                output);
    cli_json_close('}');
    cli_free_tensors(all);
    tenon_model_free(s.model);
    tenon_report_free(s.report);
}
