/* Operands of the steps that are not loop kernels. Views cost such a step nothing if strides can express
 * them: a transposed weight, one third of a fused projection, or key heads repeated for their group. */
#include "passes/fusion.h"

/* Those of attention's gradient. */
#define MOST_OPERANDS 5

/* Follows `value`, whose elements are the points of `loops`, down to a node that has to be stored. The
 * window has an axis for each loop. */
static bool try_window(const tn_fusion *f, tn_value value, const tn_loops *loops, bool widens,
                       tn_window *window, tn_obstacle *obstacle)
{
    tn_index index = tn_counting_index(f->sizes, loops, ~0u);
    for (;; value = value->inputs[0]) {
        if (widens && tn_is_widened_weight(value))
            continue;
        if (f->nodes[value->id].stored || !tn_only_moves(value))
            break;
        if (value->primitive == TN_RESHAPE)
            continue;
        tn_layout layout = tn_view_layout(f->sizes, value);
        if (!tn_follow_layout(f->sizes, loops, &layout, &index, obstacle))
            return false;
    }
    *window = (tn_window){
        value, {.shape.rank = loops->count, .offset = index.position.offset, .backwards = index.backwards}};
    for (int loop = 0; loop < loops->count; loop++) {
        window->layout.shape.dims[loop] = loops->extents[loop];
        window->layout.strides[loop] = index.position.strides[loop];
    }
    return true;
}

static tn_loops loops_over(tn_sizes *sizes, tn_value value)
{
    tn_loops loops = {.count = value->rank};
    for (int axis = 0; axis < value->rank; axis++)
        loops.extents[axis] = tn_size_resolve(sizes, value->dims[axis]);
    return loops;
}

static tn_window whole(const tn_fusion *f, tn_value value)
{
    return (tn_window){value, tn_dense_layout(f->sizes, value->rank, value->dims)};
}

static tn_window find_window(const tn_fusion *f, tn_value value, bool widens)
{
    tn_loops loops = loops_over(f->sizes, value);
    tn_window window;
    tn_obstacle obstacle;
    return try_window(f, value, &loops, widens, &window, &obstacle) ? window : whole(f, value);
}

tn_window tn_window_on(tn_fusion *f, tn_value value)
{
    tn_window window = find_window(f, value, false);
    f->nodes[window.base->id].stored = true;
    return window;
}

static tn_operand describe(const tn_window *window)
{
    tn_operand operand = {window->base->dtype, window->layout.shape.rank,
                          .access = {-1, {window->layout.offset}}};
    for (int axis = 0; axis < operand.rank; axis++) {
        operand.dims[axis] = window->layout.shape.dims[axis];
        operand.access.position.strides[axis] = window->layout.strides[axis];
    }
    return operand;
}

static tn_operand claim(tn_fusion *f, const tn_window *window)
{
    tn_operand operand = describe(window);
    f->nodes[window->base->id].stored = true;
    operand.access.buffer = tn_buffer_of(f, window->base);
    return operand;
}

tn_operand tn_dense_operand(tn_fusion *f, tn_value value)
{
    tn_window window = find_window(f, value, false);
    tn_operand operand = describe(&window);
    if (!tn_operand_is_dense(f->sizes, &operand))
        window = whole(f, value);
    return claim(f, &window);
}

/* Keys or values whose heads each repeat for a group of query heads, as a window on the distinct heads. */
static bool try_grouped_heads(const tn_fusion *f, tn_value value, tn_window *window)
{
    enum { BATCH, HEAD, WITHIN_GROUP };
    tn_loops loops = loops_over(f->sizes, value);
    tn_obstacle obstacle;
    if (try_window(f, value, &loops, false, window, &obstacle)) {
        if (window->layout.strides[HEAD] == f->sizes->zero)
            window->layout.shape.dims[HEAD] = f->sizes->one;
        return true;
    }
    if (obstacle.loop != HEAD || !tn_split_loop(f->sizes, &loops, &obstacle) ||
        !try_window(f, value, &loops, false, window, &obstacle) ||
        window->layout.strides[WITHIN_GROUP] != f->sizes->zero)
        return false;
    for (int axis = WITHIN_GROUP; axis < value->rank; axis++) {
        window->layout.shape.dims[axis] = window->layout.shape.dims[axis + 1];
        window->layout.strides[axis] = window->layout.strides[axis + 1];
    }
    window->layout.shape.rank--;
    return true;
}

static bool is_readable(const tn_fusion *f, tn_value heavy, int input, const tn_window *window)
{
    tn_operand operand = describe(window);
    return f->target->reads(f->sizes, heavy, input, &operand);
}

static bool try_grouped_keys_and_values(const tn_fusion *f, tn_value attention, tn_window *windows)
{
    for (int i = 1; i <= 2; i++) {
        if (!try_grouped_heads(f, attention->inputs[i], &windows[i]) ||
            !is_readable(f, attention, i, &windows[i]))
            return false;
    }
    return windows[1].layout.shape.dims[1] == windows[2].layout.shape.dims[1];
}

static int count_operands(tn_value heavy)
{
    return heavy->input_count - (tn_bias_input(heavy) >= 0);
}

static bool try_operand(const tn_fusion *f, tn_value heavy, int input, tn_window *window)
{
    tn_loops loops = loops_over(f->sizes, heavy->inputs[input]);
    tn_obstacle obstacle;
    bool widens = heavy->primitive == TN_MATMUL && f->target->widens_operands;
    return try_window(f, heavy->inputs[input], &loops, widens, window, &obstacle) &&
           is_readable(f, heavy, input, window);
}

/* Where strides cannot express an operand, one of its views has to be stored. A reshape is tried first, which
 * a matrix and its transpose can then share. */
static tn_window find_operand(tn_fusion *f, tn_value heavy, int input)
{
    tn_window window;
    if (try_operand(f, heavy, input, &window))
        return window;
    tn_value value = heavy->inputs[input];
    if (value->primitive == TN_VIEW && value->inputs[0]->primitive == TN_RESHAPE &&
        tn_element_size_count(f->sizes, value) == tn_element_size_count(f->sizes, value->inputs[0])) {
        bool *stored = &f->nodes[value->inputs[0]->id].stored, was_stored = *stored;
        *stored = true;
        bool found = try_operand(f, heavy, input, &window);
        *stored = was_stored;
        if (found)
            return window;
    }
    return whole(f, value);
}

static void find_operands(tn_fusion *f, tn_value heavy, tn_window *windows)
{
    bool grouped = tn_is_attention(heavy) && try_grouped_keys_and_values(f, heavy, windows);
    for (int i = 0; i < count_operands(heavy); i++) {
        if (!grouped || i == 0 || i > 2)
            windows[i] = find_operand(f, heavy, i);
    }
}

void tn_store_unreadable_views(tn_fusion *f, tn_value heavy)
{
    tn_window windows[MOST_OPERANDS];
    find_operands(f, heavy, windows);
    for (int i = 0; i < count_operands(heavy); i++)
        f->nodes[windows[i].base->id].stored |= tn_only_moves(windows[i].base);
}

void tn_heavy_operands(tn_fusion *f, tn_step *step)
{
    tn_window windows[MOST_OPERANDS];
    find_operands(f, step->node, windows);
    step->operand_count = count_operands(step->node);
    step->operands = TN_NEW(f->arena, tn_operand, step->operand_count);
    for (int i = 0; i < step->operand_count; i++)
        step->operands[i] = claim(f, &windows[i]);
}
