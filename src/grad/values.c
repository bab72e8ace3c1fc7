/* The old nodes' values in the new graph.
 *
 * Where the seeds are known from the start, a loss is put off until its own rule's turn, and so is all that
 * follows from it. A rule rarely needs those values: the gradient of a mean is known before the mean. The
 * loss and its gradient then come from one pass over the scores, and a linear layer that runs in chunks with
 * its loss computes each chunk's logits once. */
#include "grad/tape.h"

/* A loop that carries nothing is one over chunks, whose backward loop can give its results as well. */
static bool is_loss(const tn_tape *t, tn_value node)
{
    return node->primitive == TN_LOOP ? node->input_count == 0
                                      : node->primitive == TN_CROSS_ENTROPY && t->active[node->id];
}

/* The first place from which nodes may change their order, since none after it binds or checks a size. */
static int start_of_free_order(const tn_tape *t)
{
    const tn_values *nodes = &t->graph->body.nodes;
    if (t->derivative->seeds_come_late)
        return nodes->count;
    int n = nodes->count;
    while (n > 0 && !tn_is_effect(nodes->items[n - 1]) && nodes->items[n - 1]->primitive != TN_IF &&
           !tn_rebinds(nodes->items[n - 1]))
        n--;
    return n;
}

static bool has_its_inputs(const tn_tape *t, tn_value node)
{
    bool all = true;
    for (int i = 0; i < node->input_count; i++)
        all &= t->forward.replacements[node->inputs[i]->id] != NULL;
    return all;
}

void tn_build_forward(tn_tape *t)
{
    const tn_values *nodes = &t->graph->body.nodes;
    int free_order = start_of_free_order(t);
    for (int n = 0; n < nodes->count; n++) {
        tn_value node = nodes->items[n];
        if (!t->forward.uses[node->id])
            continue;
        /* A loop's inputs do not show all that it reads. */
        bool may_read_a_loss = node->primitive == TN_LOOP && t->put_off.count > 0;
        if (n >= free_order && (is_loss(t, node) || may_read_a_loss || !has_its_inputs(t, node)))
            TN_PUSH(t->b->arena, &t->put_off, node);
        else
            tn_copy_node(&t->forward, node);
    }
    t->forward.as_backward = true;
}

tn_value tn_forward_value(tn_tape *t, tn_value old)
{
    tn_value *values = t->forward.replacements;
    for (int n = 0; !values[old->id] && n < t->put_off.count; n++) {
        if (!values[t->put_off.items[n]->id])
            tn_copy_node(&t->forward, t->put_off.items[n]);
    }
    return values[old->id];
}

void tn_catch_up(tn_tape *t)
{
    for (int n = 0; n < t->put_off.count; n++) {
        tn_value node = t->put_off.items[n];
        if (!t->forward.replacements[node->id] && node->primitive != TN_LOOP && !is_loss(t, node) &&
            has_its_inputs(t, node))
            tn_copy_node(&t->forward, node);
    }
}

static tn_value first_missing_input(const tn_value *values, tn_value node)
{
    for (int i = 0; i < node->input_count; i++) {
        if (!values[node->inputs[i]->id])
            return node->inputs[i];
    }
    return NULL;
}

tn_value tn_saved(tn_tape *t, tn_value old)
{
    tn_value *values = t->backward.replacements;
    t->wanted[tn_beneath_views(old)->id] = true;
    if (values[old->id])
        return values[old->id];
    /* A block may be too deep to recurse through. */
    tn_values path = {0};
    TN_PUSH(t->b->arena, &path, old);
    while (path.count > 0) {
        tn_value node = path.items[path.count - 1];
        bool again = tn_only_moves(node) || (t->recomputed && t->recomputed[node->id]);
        tn_value missing = again ? first_missing_input(values, node) : NULL;
        if (missing) {
            TN_PUSH(t->b->arena, &path, missing);
            continue;
        }
        if (again)
            tn_copy_node(&t->backward, node);
        else
            values[node->id] = tn_forward_value(t, node);
        path.count--;
    }
    return values[old->id];
}
