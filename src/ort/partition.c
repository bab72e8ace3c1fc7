/* Chooses the nodes that Tenon takes, and groups them into the fewest partitions.
 *
 * All nodes start as claimed. Each round forms partitions, and declines the nodes that either ONNX Runtime
 * could not hand over or the compiler would not run there, until a round declines none. */
#include "ort/partition.h"

#include "base/integer.h"
#include "base/text.h"

/* The first releases that compile in several rounds, and that pass a partition what its subgraphs capture. */
#define COMPILES_AGAIN_SINCE 26
#define PASSES_CAPTURES_SINCE 32

static int node_count(const tn_partitioning *p)
{
    return p->graph.model->graph.node_count;
}

static const tn_onnx_node *node_at(const tn_partitioning *p, int index)
{
    return &p->graph.model->graph.nodes[index];
}

static bool is_constant(const tn_partitioning *p, const char *name)
{
    return tn_map_get_name(&p->graph.constants, name) != NULL;
}

void tn_decline(tn_partitioning *p, int node, const char *format, ...)
{
    if (p->candidates[node].refusal)
        return;
    tn_text text = {.arena = &p->arena};
    va_list arguments;
    va_start(arguments, format);
    tn_print_list(&text, format, arguments);
    va_end(arguments);
    p->candidates[node].refusal = tn_text_string(&text);
    p->has_changed = true;
}

static bool is_listed(const char *list, const char *name)
{
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        if (length == strlen(name) && strncmp(list, name, length) == 0)
            return true;
    }
    return false;
}

static void list_candidates(tn_partitioning *p)
{
    p->candidates = TN_NEW(&p->arena, tn_candidate, node_count(p));
    for (int n = 0; n < node_count(p); n++) {
        const tn_onnx_node *node = node_at(p, n);
        const tn_ort_node *extra = &p->graph.nodes[n];
        if (extra->is_taken)
            tn_decline(p, n, "another provider has it");
        if (extra->fault)
            tn_decline(p, n, "%s", extra->fault);
        if (is_listed(p->provider->declined, node->op_type) || is_listed(p->provider->declined, node->name))
            tn_decline(p, n, "the option \"decline\" names it");
        p->candidates[n].is_constant = true;
        for (int i = 0; i < extra->reads.count; i++) {
            const tn_candidate *producer = tn_map_get_name(&p->producers, extra->reads.items[i]);
            p->candidates[n].is_constant &=
                producer ? producer->is_constant : is_constant(p, extra->reads.items[i]);
        }
        for (int i = 0; i < node->output_count; i++) {
            if (*node->outputs[i])
                tn_map_put_name(&p->arena, &p->producers, node->outputs[i], &p->candidates[n]);
        }
    }
}

/* ---- Forming partitions ---- */

/* A claimed node goes one level past the declined nodes that it needs, so no path leaves a partition and
 * returns to it. Work on constants then moves up to its first reader, where it stays work on constants.
 * Returns the number of levels. */
static int assign_levels(tn_partitioning *p)
{
    int highest = 0, *latest = TN_NEW(&p->arena, int, node_count(p));
    for (int n = 0; n < node_count(p); n++) {
        tn_candidate *own = &p->candidates[n];
        const tn_names *reads = &p->graph.nodes[n].reads;
        own->level = 0;
        for (int i = 0; i < reads->count; i++) {
            const tn_candidate *producer = tn_map_get_name(&p->producers, reads->items[i]);
            if (producer)
                own->level = (int)tn_max(own->level, producer->level + (producer->refusal && !own->refusal));
        }
        highest = (int)tn_max(highest, own->level);
        latest[n] = INT32_MAX;
    }
    for (int n = node_count(p) - 1; n >= 0; n--) {
        tn_candidate *own = &p->candidates[n];
        const tn_names *reads = &p->graph.nodes[n].reads;
        if (own->is_constant && !own->refusal && latest[n] != INT32_MAX)
            own->level = latest[n];
        for (int i = 0; i < reads->count; i++) {
            const tn_candidate *producer = tn_map_get_name(&p->producers, reads->items[i]);
            if (producer)
                latest[producer - p->candidates] = (int)tn_min(latest[producer - p->candidates], own->level);
        }
    }
    return highest + 1;
}

static bool are_together(const tn_candidate *producer, const tn_candidate *reader)
{
    return producer && reader && !producer->refusal && !reader->refusal && producer->level == reader->level;
}

/* Why ONNX Runtime cannot pass this value to a partition or take it back, or NULL. */
static const char *why_it_cannot_cross(tn_partitioning *p, const char *name)
{
    const tn_onnx_value *value = tn_ort_value(&p->graph, name);
    if (value->strange_kind)
        return tn_format(&p->arena, "a %s", value->strange_kind);
    if (tn_has_parts(value))
        return value->info.container ? "a sequence or a map" : "an optional";
    tn_dtype dtype = value->info.dtype;
    if (!tenon_dtype_size(dtype) || tn_elements_per_byte(dtype) > 1 ||
        (dtype == TENON_STRING && p->provider->is_on_gpu))
        return tn_format(&p->arena, "a tensor of %s", tenon_dtype_name(dtype));
    return NULL;
}

/* Adds a value to the inputs or the outputs of a claimed node's partition. */
static void cross(tn_partitioning *p, tn_map *crossed, int node, const char *name, bool enters)
{
    int level = p->candidates[node].level;
    const char *obstacle = why_it_cannot_cross(p, name);
    if (obstacle)
        tn_decline(p, node, "its %s \"%.200s\" is %s, which cannot %s a partition on %s",
                   enters ? "input" : "output", name, obstacle, enters ? "enter" : "leave",
                   tenon_device_name(p->provider->device));
    if (tn_map_get_name(&crossed[level], name))
        return;
    tn_map_put_name(&p->arena, &crossed[level], name, name);
    TN_PUSH(&p->arena, enters ? &p->parts.items[level].inputs : &p->parts.items[level].outputs, name);
}

/* `reader` is NULL for an output of the graph. */
static void note_read(tn_partitioning *p, tn_map *crossed, const tn_candidate *reader, const char *name)
{
    const tn_candidate *producer = tn_map_get_name(&p->producers, name);
    if (are_together(producer, reader) || is_constant(p, name))
        return;
    if (producer && !producer->refusal)
        cross(p, crossed, (int)(producer - p->candidates), name, false);
    if (reader && !reader->refusal)
        cross(p, crossed, (int)(reader - p->candidates), name, true);
}

static void check_captures(tn_partitioning *p, const tn_ort_part *part)
{
    tn_map passed = {0};
    for (int i = 0; i < part->nodes.count; i++) {
        const tn_ort_node *node = &p->graph.nodes[part->nodes.items[i]];
        for (int k = 0; k < node->first_capture; k++)
            tn_map_put_name(&p->arena, &passed, node->reads.items[k], node);
    }
    for (int i = 0; i < part->nodes.count; i++) {
        int n = part->nodes.items[i];
        const tn_ort_node *node = &p->graph.nodes[n];
        for (int k = node->first_capture; k < node->reads.count; k++) {
            const char *name = node->reads.items[k];
            if (!is_constant(p, name) && !tn_map_get_name(&passed, name) &&
                !are_together(tn_map_get_name(&p->producers, name), &p->candidates[n]))
                tn_decline(
                    p, n,
                    "only its subgraph reads \"%.200s\", which ONNX Runtime 1.%d would not pass to the "
                    "partition; upgrade to 1.%d",
                    name, tn_ort_release, PASSES_CAPTURES_SINCE);
        }
    }
}

/* What this leaves is fit for use only if it declines nothing. */
static void form_partitions(tn_partitioning *p)
{
    p->parts.count = assign_levels(p);
    p->parts.items = TN_NEW(&p->arena, tn_ort_part, p->parts.count);
    tn_map *crossed = TN_NEW(&p->arena, tn_map, p->parts.count);
    for (int n = 0; n < node_count(p); n++) {
        const tn_candidate *own = &p->candidates[n];
        if (!own->refusal)
            TN_PUSH(&p->arena, &p->parts.items[own->level].nodes, n);
        for (int i = 0; i < p->graph.nodes[n].reads.count; i++)
            note_read(p, crossed, own, p->graph.nodes[n].reads.items[i]);
    }
    for (int i = 0; i < p->graph.outputs.count; i++)
        note_read(p, crossed, NULL, p->graph.outputs.items[i]);
    for (tn_ort_part *part = p->parts.items; part < p->parts.items + p->parts.count; part++) {
        part->binds_shapes = true;
        if (tn_ort_release < PASSES_CAPTURES_SINCE)
            check_captures(p, part);
    }
}

/* ---- Answering ONNX Runtime ---- */

typedef struct claiming {
    tn_partitioning p;
    OrtEpGraphSupportInfo *claims;
} claiming;

static void log_choices(const tn_partitioning *p)
{
    const tn_provider *provider = p->provider;
    int claimed = 0, offered = 0, partitions = 0;
    for (int n = 0; n < node_count(p); n++) {
        const char *refusal = p->candidates[n].refusal;
        offered += !p->graph.nodes[n].is_taken;
        claimed += !refusal;
        if (refusal && !p->graph.nodes[n].is_taken)
            tn_ort_log(provider->logger,
                       provider->forbids_fallback ? ORT_LOGGING_LEVEL_WARNING : ORT_LOGGING_LEVEL_INFO,
                       "Tenon declines node \"%.200s\" (%.100s): %s", node_at(p, n)->name,
                       node_at(p, n)->op_type, refusal);
    }
    for (int i = 0; i < p->parts.count; i++)
        partitions += p->parts.items[i].nodes.count > 0;
    if (offered)
        tn_ort_log(provider->logger, ORT_LOGGING_LEVEL_INFO, "Tenon takes %d of %d nodes on %s, in %d %s",
                   claimed, offered, tenon_device_name(provider->device), partitions,
                   partitions == 1 ? "partition" : "partitions");
}

static void claim(void *argument)
{
    claiming *job = argument;
    tn_partitioning *p = &job->p;
    list_candidates(p);
    for (int n = 0; p->provider->has_compiled && tn_ort_release < COMPILES_AGAIN_SINCE && n < node_count(p);
         n++)
        tn_decline(p, n, "it comes in a second round, which fails in ONNX Runtime 1.%d; upgrade to 1.%d",
                   tn_ort_release, COMPILES_AGAIN_SINCE);
    do {
        p->has_changed = false;
        form_partitions(p);
        bool are_sound = !p->has_changed;
        for (int i = 0; are_sound && i < p->parts.count; i++) {
            if (p->parts.items[i].nodes.count)
                tn_survey_part(p, &p->parts.items[i]);
        }
    } while (p->has_changed);
    log_choices(p);

    OrtNodeFusionOptions options = {TN_ORT_VERSION, .drop_constant_initializers = true};
    for (const tn_ort_part *part = p->parts.items; part < p->parts.items + p->parts.count; part++) {
        const OrtNode **nodes = TN_NEW(&p->arena, const OrtNode *, part->nodes.count);
        for (int i = 0; i < part->nodes.count; i++)
            nodes[i] = p->graph.nodes[part->nodes.items[i]].handle;
        if (part->nodes.count)
            tn_ort_require(&p->arena, tn_ort_ep->EpGraphSupportInfo_AddNodesToFuse(
                                          job->claims, nodes, (size_t)part->nodes.count, &options));
    }
}

OrtStatus *tn_claim_nodes(OrtEp *provider, const OrtGraph *graph, OrtEpGraphSupportInfo *claims)
{
    /* A subgraph is offered before the node that holds it, which is better taken whole. */
    const OrtNode *holder;
    TN_ORT_CHECK(tn_ort->Graph_GetParentNode(graph, &holder));
    if (holder)
        return NULL;
    claiming job = {{.provider = (tn_provider *)provider}, claims};
    tenon_error error;
    tenon_status status = tn_read_ort_graph(graph, false, &job.p.graph, &error);
    if (status == TENON_OK)
        status = tn_try(&job.p.arena, claim, &job, &error);
    tn_arena_free(&job.p.arena);
    tenon_model_free(job.p.graph.model);
    return tn_to_ort_status(status, &error);
}
