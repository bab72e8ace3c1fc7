/* Merging kernels. Each is written for one stored value, so two that read the same elements, or of which one
 * reads what the other has just stored, go over memory twice. Where their loops agree they become one kernel
 * with several stores: a residual sum with its norm, a loss with its gradient, or all of an optimizer's step.
 *
 * The later kernel moves up to the earlier one. No result changes, as a value that is handed over still
 * rounds as its store did. A store that nothing reads any more is dropped. */
#include "passes/fusion.h"

/* How many steps a kernel may pass. Moving up makes its results live that much longer. */
#define FARTHEST_MOVE 8

/* Beyond these, a GPU's threads run short of registers and a CPU of streams to prefetch. */
#define MOST_MERGED_INSTRUCTIONS 96
#define MOST_MERGED_STREAMS 12

/* An instruction with its position, over the merged kernel's loops. */
typedef struct entry {
    tn_instruction in;
    int buffer;
    tn_position position;
} entry;

typedef struct merger {
    tn_fusion *f;
    int *read_counts;      /* by buffer */
    const tn_kernel *nest; /* the one of the two whose loops the other's are products of */
    int count;
    entry entries[3 * TN_MAX_INSTRUCTIONS];
    bool shares; /* the later kernel has been spared a load that changes at every point */
} merger;

static bool is_access(const tn_instruction *in)
{
    return in->kind == TN_DO_LOAD || in->kind == TN_DO_STORE;
}

/* ---- Loops ---- */

/* For each of the fine loops: the coarse one that it is a part of, and by how much it steps that one. */
typedef struct refinement {
    int loops[TN_MAX_LOOPS];
    tn_size steps[TN_MAX_LOOPS];
} refinement;

static bool refine(tn_sizes *sizes, const tn_kernel *coarse, const tn_kernel *fine, refinement *out)
{
    int loop = coarse->loop_count - 1;
    tn_size step = sizes->one;
    for (int part = fine->loop_count - 1; part >= 0; part--) {
        bool is_reduced = part >= fine->loop_count - fine->reduced_count;
        if (loop < 0 ||
            (coarse->reduced_count && is_reduced != (loop >= coarse->loop_count - coarse->reduced_count)))
            return false;
        /* A row of no elements has work of its own, which the other kernel's operands may not be fit for. */
        if (is_reduced && !coarse->reduced_count && fine->extents[part]->low < 1)
            return false;
        out->loops[part] = loop;
        out->steps[part] = step;
        step = tn_size_multiply(sizes, step, fine->extents[part]);
        if (step == coarse->extents[loop]) {
            loop--;
            step = sizes->one;
        }
    }
    return loop < 0 && (fine->reduced_count || !coarse->reduced_count);
}

static entry read_instruction(const merger *m, const tn_kernel *kernel, int index, const refinement *loops)
{
    entry own = {kernel->instructions[index], -1};
    const tn_position *position = own.in.kind == TN_DO_POSITION ? own.in.position : NULL;
    if (is_access(&own.in)) {
        own.buffer = kernel->accesses[own.in.access].buffer;
        position = &kernel->accesses[own.in.access].position;
    }
    own.position.offset = position ? position->offset : NULL;
    for (int loop = 0; position && loop < m->nest->loop_count; loop++)
        own.position.strides[loop] =
            tn_size_multiply(m->f->sizes, position->strides[loops->loops[loop]], loops->steps[loop]);
    return own;
}

/* ---- Instructions ---- */

static bool is_same(const merger *m, const entry *a, const entry *b)
{
    const tn_instruction *x = &a->in, *y = &b->in;
    return x->kind == y->kind && x->dtype == y->dtype && x->function == y->function &&
           x->operand_count == y->operand_count && a->buffer == b->buffer &&
           memcmp(x->operands, y->operands, (size_t)x->operand_count * sizeof(int)) == 0 &&
           (x->kind != TN_DO_CONSTANT || x->constant.integer == y->constant.integer) &&
           (x->kind != TN_DO_INDEX ||
            (x->check.limit == y->check.limit && x->check.wraps == y->check.wraps)) &&
           tn_same_position(m->nest->loop_count, &a->position, &b->position);
}

static int count_moving_loops(const merger *m, const entry *access)
{
    int count = 0;
    for (int loop = 0; loop < m->nest->loop_count; loop++)
        count += access->position.strides[loop] != m->f->sizes->zero;
    return count;
}

static bool changes_everywhere(const merger *m, const entry *load)
{
    return count_moving_loops(m, load) == m->nest->loop_count;
}

static int add(merger *m, const entry *own)
{
    for (int i = 0; i < m->count; i++) {
        if (is_same(m, &m->entries[i], own)) {
            m->shares |= own->in.kind == TN_DO_LOAD && changes_everywhere(m, own);
            return i;
        }
    }
    m->entries[m->count] = *own;
    return m->count++;
}

/* The value that a load would find after the store; or -1 if it is not the one stored at the same point. */
static int hand_over(merger *m, const entry *store, const entry *load)
{
    if (load->in.kind != TN_DO_LOAD || load->in.operand_count ||
        !tn_same_position(m->nest->loop_count, &store->position, &load->position))
        return -1;
    m->shares |= changes_everywhere(m, load);
    int value = store->in.operands[0];
    const tn_instruction *in = &m->entries[value].in;
    bool is_rounded = !tn_is_half(in->dtype) || in->kind == TN_DO_LOAD ||
                      (in->kind == TN_DO_FUNCTION && in->function == TN_CAST);
    return is_rounded ? value : add(m, &(entry){{TN_DO_FUNCTION, in->dtype, TN_CAST, 1, {value}}, -1});
}

/* The first of the earlier kernel's accesses that `own` must follow, or NULL. */
static const entry *find_conflict(const merger *m, int earlier_count, const entry *own)
{
    for (int i = 0; own->buffer >= 0 && i < earlier_count; i++) {
        if (m->entries[i].buffer == own->buffer &&
            (m->entries[i].in.kind == TN_DO_STORE || own->in.kind == TN_DO_STORE))
            return &m->entries[i];
    }
    return NULL;
}

static bool add_kernel(merger *m, const tn_kernel *kernel)
{
    refinement loops;
    int earlier_count = m->count, places[TN_MAX_INSTRUCTIONS];
    if (!refine(m->f->sizes, kernel, m->nest, &loops))
        return false;
    m->shares = false;
    for (int i = 0; i < kernel->instruction_count; i++) {
        entry own = read_instruction(m, kernel, i, &loops);
        for (int k = 0; k < own.in.operand_count; k++)
            own.in.operands[k] = places[own.in.operands[k]];
        const entry *conflict = find_conflict(m, earlier_count, &own);
        places[i] = conflict ? hand_over(m, conflict, &own) : add(m, &own);
        if (places[i] < 0)
            return false;
    }
    return true;
}

/* ---- The merged kernel ---- */

static void count_reads(merger *m, const tn_kernel *kernel, int change)
{
    for (int i = 0; i < kernel->instruction_count; i++) {
        if (kernel->instructions[i].kind == TN_DO_LOAD)
            m->read_counts[kernel->accesses[kernel->instructions[i].access].buffer] += change;
    }
}

static void append(const merger *m, tn_kernel *kernel, const entry *own, const int *places)
{
    tn_instruction *in = &kernel->instructions[kernel->instruction_count++];
    *in = own->in;
    in->loops = in->phase = 0;
    for (int k = 0; k < in->operand_count; k++)
        in->operands[k] = places[in->operands[k]];
    if (in->kind == TN_DO_POSITION)
        in->position = TN_COPY(m->f->arena, &own->position, 1);
    if (is_access(in)) {
        in->access = kernel->access_count++;
        kernel->accesses[in->access] = (tn_access){own->buffer, own->position};
    }
}

static bool is_read(const merger *m, int buffer)
{
    return m->read_counts[buffer] > 0 || m->f->plan->buffers.items[buffer].kind != TN_BUFFER_TEMPORARY;
}

/* Stores come last, by phase, as a CPU's script expects. */
static void sort_stores(tn_kernel *kernel, int first)
{
    for (int i = first + 1; i < kernel->instruction_count; i++) {
        for (tn_instruction *in = &kernel->instructions[i];
             in > kernel->instructions + first && in[-1].phase > in->phase; in--) {
            tn_instruction earlier = in[-1];
            in[-1] = *in;
            *in = earlier;
        }
    }
}

static void join_origins(tn_arena *arena, const tn_step *const *steps, tn_kernel *kernel)
{
    TN_LIST(const tn_origin *) origins = {0};
    for (int s = 0; s < 2; s++) {
        for (int i = 0; i <= steps[s]->kernel->origin_count; i++) {
            const tn_origin *origin = i ? steps[s]->kernel->origins[i - 1] : steps[s]->node->origin;
            for (int k = 0; origin && k < origins.count; k++)
                origin = origins.items[k] == origin ? NULL : origin;
            if (origin)
                TN_PUSH(arena, &origins, origin);
        }
    }
    kernel->origins = origins.items;
    kernel->origin_count = origins.count;
}

static tn_kernel *finish(merger *m, int access_count, const tn_step *const *steps)
{
    tn_arena *arena = m->f->arena;
    tn_kernel *kernel = TN_NEW(arena, tn_kernel, 1);
    kernel->instructions = TN_NEW(arena, tn_instruction, m->count);
    kernel->accesses = TN_NEW(arena, tn_access, access_count);
    int places[TN_COUNT_OF(m->entries)];
    for (int i = 0; i < m->count; i++) {
        places[i] = kernel->instruction_count;
        if (m->entries[i].in.kind != TN_DO_STORE)
            append(m, kernel, &m->entries[i], places);
    }
    count_reads(m, steps[0]->kernel, -1);
    count_reads(m, steps[1]->kernel, -1);
    count_reads(m, kernel, 1);
    int first_store = kernel->instruction_count;
    for (int i = 0; i < m->count; i++) {
        if (m->entries[i].in.kind == TN_DO_STORE && is_read(m, m->entries[i].buffer))
            append(m, kernel, &m->entries[i], places);
    }
    tn_loops loops = {m->nest->loop_count, .reduced = tn_reduced_loops(m->nest)};
    memcpy(loops.extents, m->nest->extents, sizeof loops.extents);
    tn_finish_kernel(m->f->sizes, &loops, kernel);
    sort_stores(kernel, first_store);
    join_origins(arena, steps, kernel);
    return kernel;
}

/* The two steps' kernels as one, or NULL. */
static tn_kernel *merge(merger *m, const tn_step *const *steps)
{
    const tn_kernel *first = steps[0]->kernel, *second = steps[1]->kernel;
    bool second_is_finer = first->loop_count != second->loop_count ? second->loop_count > first->loop_count
                                                                   : second->reduced_count > 0;
    m->nest = second_is_finer ? second : first;
    m->count = 0;
    if (m->nest->loop_count == 0 || !add_kernel(m, first) || !add_kernel(m, second) || !m->shares)
        return NULL;
    int access_count = 0, stream_count = 0;
    for (const entry *own = m->entries; own < m->entries + m->count; own++) {
        access_count += is_access(&own->in);
        stream_count += is_access(&own->in) && count_moving_loops(m, own) > 0;
    }
    bool fits = m->count <= MOST_MERGED_INSTRUCTIONS && stream_count <= MOST_MERGED_STREAMS &&
                access_count <= TN_MAX_ACCESSES;
    return fits ? finish(m, access_count, steps) : NULL;
}

/* ---- Steps ---- */

/* A loop's own kernels overwrite what it carries, and a buffer that is sized by data gets its memory from the
 * step that writes it. */
static bool can_be_merged(const merger *m, const tn_step *step)
{
    bool can = step->kind == TN_STEP_KERNEL && step->node->primitive != TN_LOOP;
    for (int i = 0; can && i < step->kernel->access_count; i++)
        can = !m->f->plan->buffers.items[step->kernel->accesses[i].buffer].sized_by_data;
    return can;
}

static bool stores_anything(const tn_kernel *kernel)
{
    return kernel->instructions[kernel->instruction_count - 1].kind == TN_DO_STORE;
}

static void merge_upwards(merger *m, tn_steps *steps, int position)
{
    const tn_step *later = steps->items[position];
    for (int i = position - 1, passed = 0; i >= 0 && passed <= FARTHEST_MOVE; i--) {
        tn_step *earlier = steps->items[i];
        if (!earlier)
            continue;
        /* The forward pass must be able to end before the backward one has its seeds. */
        bool may_merge = can_be_merged(m, earlier) && earlier->node->in_backward == later->node->in_backward;
        tn_kernel *both = may_merge ? merge(m, (const tn_step *[]){earlier, later}) : NULL;
        if (both) {
            earlier->kernel = both;
            steps->items[position] = NULL;
            if (stores_anything(both)) {
                merge_upwards(m, steps, i);
            } else { /* as with the first value of something that a loop carries and nothing reads */
                count_reads(m, both, -1);
                steps->items[i] = NULL;
            }
        }
        if (both || !tn_can_change_places(earlier, later->kernel))
            return;
        passed++;
    }
}

static void merge_in_block(merger *m, tn_steps *steps)
{
    for (int i = 0; i < steps->count; i++) {
        merge_in_block(m, &steps->items[i]->blocks[0]);
        merge_in_block(m, &steps->items[i]->blocks[1]);
        if (can_be_merged(m, steps->items[i]))
            merge_upwards(m, steps, i);
    }
    tn_close_gaps(steps);
}

static void count_read(void *read_counts, int buffer, bool written)
{
    ((int *)read_counts)[buffer] += !written;
}

void tn_merge_kernels(tn_fusion *f)
{
    merger *m = TN_NEW(f->arena, merger, 1);
    m->f = f;
    m->read_counts = TN_NEW(f->arena, int, f->plan->buffers.count);
    for (int i = 0; i < f->plan->body.count; i++)
        tn_visit_nested_buffers(f->plan->body.items[i], count_read, m->read_counts);
    merge_in_block(m, &f->plan->body);
}
