/* Whether the compiler would run a partition. The answer is tenon_explain()'s, so there is no other list.
 *
 * ONNX Runtime often cannot infer a rank, and the compiler then cannot decide. It compiles for the ranks of
 * each run, though, so a node that it lowers at any one rank is sound in its types and attributes. Unknown
 * ranks are therefore guessed, until each node has been lowered or refused. */
#include "base/text.h"
#include "ort/partition.h"
#include "tenon/explain.h"

typedef struct survey {
    tn_partitioning *p;
    const tn_ort_part *part;
    const tenon_report *report;
    bool guesses;
} survey;

/* Indices, labels and lengths often have fewer axes than the floats that they go with. */
typedef struct guess {
    int of_floats, of_others;
} guess;

static void guess_ranks(const tn_ort_graph *graph, guess ranks)
{
    static const int64_t shape[] = {-1, -1, -1, -1, -1};
    static const char *const names[] = {"", "", "", "", ""};
    for (int i = 0; i < graph->unranked.count; i++) {
        tenon_value_info *info = &graph->unranked.items[i]->info;
        info->rank = tn_is_float(info->dtype) ? ranks.of_floats : ranks.of_others;
        info->shape = shape;
        info->dim_names = names;
    }
}

static const char *reason_of(tn_partitioning *p, const tenon_report_node *node)
{
    const char *reason =
        tn_format(&p->arena, "%s%s%s", node->reason, *node->remedy ? "; " : "", node->remedy);
    return node->parent < 0 ? reason
                            : tn_format(&p->arena, "in its subgraph, node \"%.200s\" (%.100s): %s",
                                        node->name, node->op_type, reason);
}

/* Made-up sizes and ranks can make a sound node look invalid, but only a rank can make it look unsupported.
 */
static bool is_convincing(const survey *s, const tn_candidate *candidate, tenon_status status)
{
    return (status == TENON_UNSUPPORTED) + !s->guesses + !candidate->is_accepted >= 2;
}

static void read_report(void *argument)
{
    const survey *s = argument;
    tn_partitioning *p = s->p;
    const tenon_report *report = s->report;
    int *owners = TN_NEW(&p->arena, int, report->node_count); /* in the graph, of each node or its holder */
    bool *is_refused = TN_NEW(&p->arena, bool, p->graph.model->graph.node_count);
    for (size_t i = 0, next = 0; i < report->node_count; i++)
        owners[i] =
            report->nodes[i]->parent < 0 ? s->part->nodes.items[next++] : owners[report->nodes[i]->parent];
    for (size_t i = 0; i < report->refusal_count; i++) {
        const tenon_report_refusal *refusal = report->refusals[i];
        if (refusal->node < 0)
            continue;
        int owner = owners[refusal->node];
        is_refused[owner] = true;
        if (is_convincing(s, &p->candidates[owner], refusal->status))
            tn_decline(p, owner, "%s", reason_of(p, report->nodes[refusal->node]));
    }
    for (size_t i = 0; i < report->node_count; i++) {
        tn_candidate *candidate = &p->candidates[owners[i]];
        const tenon_report_node *node = report->nodes[i];
        if (node->parent >= 0)
            continue;
        candidate->is_accepted |= node->placement < TENON_REFUSED && !is_refused[owners[i]];
        if (!candidate->is_accepted && !candidate->doubt)
            candidate->doubt = reason_of(p, node);
    }
}

static void ask_compiler(survey *s)
{
    const tn_provider *provider = s->p->provider;
    tenon_model *model;
    tenon_report *report = NULL;
    tenon_error error;
    tenon_status status = tn_cut_model(&s->p->graph, s->part, &model, &error);
    if (status == TENON_OK)
        status = tenon_explain(model, tenon_device_name(provider->device), provider->compile_options, NULL, 0,
                               &report, &error);
    s->report = report;
    if (status == TENON_OK)
        status = tn_try(&s->p->arena, read_report, s, &error);
    tenon_report_free(report);
    tenon_model_free(model);
    if (status != TENON_OK)
        tn_raise_error(&s->p->arena, &error);
}

static bool is_open(const tn_candidate *candidate)
{
    return !candidate->is_accepted && !candidate->refusal;
}

static bool has_open_node(const survey *s)
{
    bool found = false;
    for (int i = 0; i < s->part->nodes.count; i++)
        found |= is_open(&s->p->candidates[s->part->nodes.items[i]]);
    return found;
}

void tn_survey_part(tn_partitioning *p, const tn_ort_part *part)
{
    static const guess ranks[] = {{2, 2}, {4, 1}, {3, 2}, {2, 1}, {1, 1}, {5, 0}, {0, 0}};
    survey s = {p, part};
    ask_compiler(&s);
    s.guesses = true;
    for (int i = 0; i < TN_COUNT_OF(ranks) && p->graph.unranked.count && has_open_node(&s); i++) {
        guess_ranks(&p->graph, ranks[i]);
        ask_compiler(&s);
    }
    guess_ranks(&p->graph, (guess){-1, -1});

    /* A doubt may pass once the node that caused it is declined. And where nothing else may run a node, the
     * first run decides. */
    if (p->has_changed || p->provider->forbids_fallback)
        return;
    for (int i = 0; i < part->nodes.count; i++) {
        int n = part->nodes.items[i];
        if (is_open(&p->candidates[n]) && !tn_has_own_schema(&p->graph.model->graph.nodes[n]))
            tn_decline(p, n, "%s", p->candidates[n].doubt);
    }
}
