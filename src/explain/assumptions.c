/* What a report has taken for granted, in words. */
#include "base/tensor.h"
#include "explain/explain.h"

/* With the negative terms moved across, as in "seq <= 512". */
static const char *guard_text(const tn_explanation *e, tn_size size, tn_relation relation)
{
    static const char *const signs[] = {"=", "!=", "<="};
    tn_sizes *sizes = e->round.study.variant->sizes;
    tn_size left = sizes->zero;
    for (const tn_size_term *term = size->terms; term < size->terms + size->term_count; term++) {
        tn_size product = tn_size_constant(sizes, term->coefficient < 0 ? term->coefficient : 0);
        for (int i = 0; i < term->degree; i++)
            product = tn_size_multiply(sizes, product, sizes->all.items[term->atoms[i]]);
        left = tn_size_subtract(sizes, left, product);
    }
    tn_text text = {.arena = e->arena};
    tn_size_print(&text, sizes, left);
    tn_print(&text, " %s ", signs[relation]);
    tn_size_print(&text, sizes, tn_size_add(sizes, size, left));
    return tn_text_string(&text);
}

static void list_guessed_elements(const tn_explanation *e, tn_sentences *list)
{
    const tn_round *round = &e->round;
    for (int i = 0; i < round->guessed.count; i++) {
        const tenon_tensor *input = &e->examples[round->guessed.items[i]].tensor;
        const void *elements = e->round.study.variant->inputs[round->guessed.items[i]].elements;
        tn_text text = {.arena = e->arena};
        tn_print(&text, "input \"%s\" holds [", input->name);
        for (int64_t k = 0; k < tn_element_count(input->rank, input->shape); k++) {
            tn_print(&text, k ? ", " : "");
            tn_print_scalar(&text, tn_code_dtype(input->dtype),
                            tn_scalar_load(tn_code_dtype(input->dtype), elements, k));
        }
        tn_print(&text, "]");
        TN_PUSH(e->arena, list, tn_text_string(&text));
    }
}

static void list_guessed_forms(const tn_explanation *e, tn_sentences *list)
{
    const tn_onnx_graph *graph = &e->program->model->graph;
    for (int i = 0; i < graph->input_count; i++) {
        const tn_onnx_value *input = &graph->inputs[i];
        if (input->info.may_be_absent && !input->part && !e->examples[i].is_given)
            TN_PUSH(e->arena, list,
                    tn_format(e->arena, "the optional input \"%s\" is %s", input->info.name,
                              e->examples[i].tensor.dtype ? "present" : "absent"));
    }
    if (e->program->model->missing_weights)
        TN_PUSH(e->arena, list, "the weights, whose file is missing here, are as the graph declares them");
    if (e->has_guessed_rank)
        TN_PUSH(e->arena, list, "a sequence whose tensors have no declared rank holds vectors");
}

static void list_guessed_sizes(const tn_explanation *e, tn_sentences *list)
{
    bool has_free_axis = false;
    for (int i = 0; i < e->free_axes.count; i++) {
        const tn_free_axis *axis = e->free_axes.items[i];
        has_free_axis |= !axis->is_given;
        if (tn_is_fixed_by_chance(e, axis))
            TN_PUSH(e->arena, list,
                    tn_format(e->arena, "axis %d of input \"%s\" has the size %d", axis->axis,
                              e->examples[axis->input].tensor.name, (int)axis->first_size));
    }
    if (has_free_axis)
        TN_PUSH(e->arena, list, "each dynamic axis is 2 or longer, where the model allows that");
}

static void list_guards(const tn_explanation *e, tn_sentences *list)
{
    const tn_round *round = &e->round;
    tn_sizes *sizes = round->study.variant->sizes;
    tn_map seen = {0};
    for (int i = round->first_guard; round->builder && i < sizes->guards.count; i++) {
        tn_size size = tn_size_resolve(sizes, sizes->guards.items[i].size);
        const char *text = guard_text(e, size, sizes->guards.items[i].relation);
        if (!size->is_constant && !tn_map_get_name(&seen, text) && !tn_map_get_name(&e->required, text))
            TN_PUSH(e->arena, list, text);
        tn_map_put_name(e->arena, &seen, text, e);
    }
}

tn_sentences tn_list_assumptions(const tn_explanation *e)
{
    tn_sentences list = {0};
    list_guessed_elements(e, &list);
    list_guessed_forms(e, &list);
    list_guessed_sizes(e, &list);
    list_guards(e, &list);
    return list;
}
