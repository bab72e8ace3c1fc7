/* Summaries of attention's bias by tile (see kernels/attention_summary.cu), and their sharing among layers.
 *
 * Steps with the same bias follow a *leader*. A stream keeps the last few summaries under their leaders, and
 * a leader forgets its own each time that it runs, so no summary outlives the values that it came from. */
#include "base/integer.h"
#include "device/gpu/attention.h"
#include "passes/indexing.h"

/* As `listed_tile` in kernels/attention.cuh. */
#define ENTRY_BYTES 8

/* ---- Finding equal biases ---- */

/* Checks that differ only in their sites find the same faults. */
static bool same_instruction(const tn_kernel *a, const tn_kernel *b, int index)
{
    const tn_instruction *x = &a->instructions[index], *y = &b->instructions[index];
    if (x->kind != y->kind || x->dtype != y->dtype || x->function != y->function ||
        x->operand_count != y->operand_count ||
        memcmp(x->operands, y->operands, (size_t)x->operand_count * sizeof *x->operands) != 0)
        return false;
    switch (x->kind) {
    case TN_DO_FUNCTION: return true;
    case TN_DO_CONSTANT: return x->constant.integer == y->constant.integer;
    case TN_DO_POSITION: return tn_same_position(a->loop_count, x->position, y->position);
    case TN_DO_INDEX: return x->check.limit == y->check.limit && x->check.wraps == y->check.wraps;
    case TN_DO_LOAD:
        return a->accesses[x->access].buffer == b->accesses[y->access].buffer &&
               tn_same_position(a->loop_count, &a->accesses[x->access].position,
                                &b->accesses[y->access].position);
    default: return false;
    }
}

static bool same_bias(tn_sizes *sizes, const tn_step *first, const tn_step *second)
{
    const tn_kernel *a = first->bias, *b = second->bias;
    bool same = a->loop_count == b->loop_count && a->instruction_count == b->instruction_count;
    for (int axis = 0; same && axis < 4; axis++)
        same = tn_size_equal(sizes, first->bias_dims[axis], second->bias_dims[axis]);
    for (int loop = 0; same && loop < a->loop_count; loop++)
        same = tn_size_equal(sizes, a->extents[loop], b->extents[loop]);
    for (int i = 0; same && i < a->instruction_count; i++)
        same = same_instruction(a, b, i);
    return same;
}

static void drop_readers(void *closure, int buffer, bool written)
{
    tn_steps *leaders = closure;
    for (int i = leaders->count - 1; written && i >= 0; i--) {
        const tn_kernel *bias = leaders->items[i]->bias;
        bool reads = false;
        for (int access = 0; access < bias->access_count; access++)
            reads |= bias->accesses[access].buffer == buffer;
        if (reads)
            leaders->items[i] = leaders->items[--leaders->count];
    }
}

/* Sharing stays within one block, and stops at any step that has blocks of its own. */
static void find_in_block(tn_arena *arena, tn_sizes *sizes, const tn_steps *steps, int *leader_ids)
{
    tn_steps leaders = {0};
    for (int i = 0; i < steps->count; i++) {
        tn_step *step = steps->items[i];
        if (step->bias) {
            int found = 0;
            while (found < leaders.count && !same_bias(sizes, leaders.items[found], step))
                found++;
            if (found == leaders.count)
                TN_PUSH(arena, &leaders, step);
            leader_ids[step->id] = leaders.items[found]->id;
        }
        tn_visit_buffers(step, drop_readers, &leaders);
        for (int side = 0; side < 2; side++) {
            if (step->blocks[side].count > 0)
                leaders.count = 0;
            find_in_block(arena, sizes, &step->blocks[side], leader_ids);
        }
    }
}

const int *tn_gpu_find_bias_leaders(tn_arena *arena, const tn_plan *plan)
{
    int *leader_ids = TN_NEW(arena, int, plan->all_steps.count);
    find_in_block(arena, plan->sizes, &plan->body, leader_ids);
    return leader_ids;
}

/* ---- Summaries in a run ---- */

/* The leader's summary; or else the oldest, which becomes the leader's and is then not valid. They are kept
 * in the order of their last use, so a model with one mask has one, and another for its gradient's tiles. */
static tn_gpu_summary *summary_of(tn_gpu_stream *stream, int leader, bool for_gradient)
{
    tn_gpu_summary *all = stream->summaries;
    int found = 0;
    while (found < TN_GPU_SUMMARY_COUNT - 1 &&
           (all[found].leader != leader || all[found].for_gradient != for_gradient))
        found++;
    tn_gpu_summary summary = all[found];
    if (summary.leader != leader || summary.for_gradient != for_gradient)
        summary = (tn_gpu_summary){summary.block, leader, for_gradient};
    memmove(all + 1, all, (size_t)found * sizeof *all);
    all[0] = summary;
    return all;
}

void tn_gpu_note_bias(tn_gpu_stream *stream, const tn_step *step)
{
    for (int i = 0; i < TN_GPU_SUMMARY_COUNT; i++)
        if (stream->summaries[i].leader == step->id)
            stream->summaries[i].tile_keys = 0;
}

static tenon_status queue_summary(tn_gpu_stream *stream, const tn_gpu_attention *attention, tn_gpu_code *code,
                                  tn_index_width width, tn_gpu_grid grid,
                                  const tn_gpu_attention_arguments *arguments, tenon_error *error)
{
    CUfunction function;
    TN_CHECK(tn_gpu_find_code(stream, code, width, 0, &function, error));
    return tn_gpu_queue_frozen_kernel(stream, function, grid, arguments,
                                      tn_gpu_attention_argument_bytes(attention), error);
}

tenon_status tn_gpu_summarise_bias(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                   tn_attention_method method, tn_index_width width,
                                   tn_gpu_attention_arguments *arguments, tenon_error *error)
{
    tn_gpu_attention *attention = step->prepared;
    tn_gpu_attention_kernels *kernels = &attention->methods[method];
    const tn_gpu_tiling *tiling = &kernels->tiling;
    int32_t *dims = arguments->summary_dims;
    for (int axis = 0; axis < 3; axis++)
        dims[axis] = (int32_t)tn_divide_up(tn_size_value(frame->bindings, step->bias_dims[axis]),
                                           axis == 2 ? tiling->queries : 1);
    bool for_gradient = step->node->primitive == TN_ATTENTION_GRADIENT;
    int64_t pairs = (int64_t)dims[0] * dims[1], rows = pairs * dims[2];
    int64_t columns = for_gradient ? pairs * tn_divide_up(arguments->keys, tiling->queries) : 0;
    size_t row_bytes = (size_t)(rows * (1 + tn_divide_up(arguments->keys, tiling->keys)) * ENTRY_BYTES);
    size_t column_bytes = (size_t)(columns * (1 + dims[2] * (tiling->queries / tiling->keys)) * ENTRY_BYTES);

    tn_gpu_summary *summary = summary_of(stream, attention->bias_leader, for_gradient);
    bool is_valid = summary->tile_queries == tiling->queries && summary->tile_keys == tiling->keys;
    if (!is_valid) {
        summary->tile_keys = 0;
        TN_CHECK(tn_gpu_reserve(stream, &summary->block, row_bytes + column_bytes, error));
    }
    arguments->summary = tn_cuda_address(summary->block->memory);
    arguments->gradient.summary_by_keys = arguments->summary + row_bytes;
    if (is_valid)
        return TENON_OK;
    TN_CHECK(queue_summary(stream, attention, &kernels->summarise, width,
                           (tn_gpu_grid){(int)rows, TN_GPU_SUMMARY_THREADS}, arguments, error));
    if (for_gradient)
        TN_CHECK(queue_summary(stream, attention, &kernels->summarise_by_keys, width,
                               (tn_gpu_grid){(int)columns, TN_GPU_TURNING_THREADS}, arguments, error));
    summary->tile_queries = tiling->queries;
    summary->tile_keys = tiling->keys;
    return TENON_OK;
}
