/* Operands of the steps that are not loop kernels. Views cost such a step nothing if strides can express
 * them: a transposed weight, one third of a fused projection, or key heads repeated for their group. */
#include "passes/fusion.h"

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

void tn_heavy_operands(tn_fusion *f, tn_step *step)
{
    tn_value node = step->node;
    tn_window windows[5];
    bool grouped = tn_is_attention(node) && try_grouped_keys_and_values(f, node, windows);
    step->operand_count = node->input_count - (tn_bias_input(node) >= 0);
    step->operands = TN_NEW(f->arena, tn_operand, step->operand_count);
    for (int i = 0; i < step->operand_count; i++) {
        if (!grouped || i == 0 || i > 2) {
            windows[i] =
                find_window(f, node->inputs[i], node->primitive == TN_MATMUL && f->target->widens_operands);
            if (!is_readable(f, node, i, &windows[i]))
                windows[i] = whole(f, node->inputs[i]);
        }
        step->operands[i] = claim(f, &windows[i]);
    }
}
