/* Writing one loop kernel: start from the value to store, and follow its inputs back to stored nodes.
 *
 * The loops start as the value's axes. An attempt may find that a loop must be split, that some loops
 * are to be reduced, or that a node cannot be computed in place. It then makes that change and gives up,
 * and the next attempt starts afresh. Each change is for good, so this ends. */
#include "passes/fusion.h"

#define DEEPEST_INLINING 48
#define MOST_VISITS 1024

/* The instruction that a failed attempt gives. Everything passes it on. */
#define GIVE_UP (-1)

typedef struct visit {
    tn_value node;
    tn_position position;
    int instruction;
} visit;

typedef struct tn_emitter {
    tn_fusion *fusion;
    tn_sizes *sizes;
    tn_value root;
    bool recompute_root;
    bool may_reduce;
    tn_loops loops;

    /* The attempt in progress. */
    tn_value last_inlined, being_inlined; /* of those that save instructions if they are stored */
    int instruction_count, access_count, visit_count;
    tn_instruction instructions[TN_MAX_INSTRUCTIONS];
    tn_position positions[TN_MAX_INSTRUCTIONS]; /* of a position, a load or a store */
    tn_value subjects[TN_MAX_INSTRUCTIONS];     /* the node that is loaded, or whose index is checked */
    visit visits[MOST_VISITS];
} emitter;

/* How the walk came to a node. */
typedef struct path {
    int depth;
    tn_value row_value; /* the first node that computes, since the number of elements last changed */
} path;

static int emit(emitter *e, tn_value node, tn_index index, path way);

/* ---- Giving up ---- */

static int store_instead(emitter *e, tn_value node)
{
    if (!node || (node == e->root && e->recompute_root) || e->fusion->nodes[node->id].stored)
        tn_raise(e->fusion->arena, TENON_INTERNAL_ERROR,
                 "no kernel can compute a %s; this is a fault in Tenon", tn_primitive_name(e->root));
    e->fusion->nodes[node->id].stored = true;
    return GIVE_UP;
}

/* A chain whose every link loads before it goes deeper fills the kernel before any link is complete. */
static int make_room(emitter *e)
{
    return store_instead(e, e->last_inlined ? e->last_inlined : e->being_inlined);
}

/* Follows a layout of `node`'s elements, or deals with the obstacle and returns false. */
static bool follow(emitter *e, tn_value node, const tn_layout *layout, tn_index *index)
{
    tn_obstacle obstacle;
    if (tn_follow_layout(e->sizes, &e->loops, layout, index, &obstacle))
        return true;
    if (!tn_split_loop(e->sizes, &e->loops, &obstacle))
        store_instead(e, node);
    return false;
}

/* ---- Instructions ---- */

static bool same_instruction(const emitter *e, int earlier, const tn_instruction *in,
                             const tn_position *position, tn_value subject)
{
    const tn_instruction *old = &e->instructions[earlier];
    return old->kind == in->kind && old->dtype == in->dtype && old->function == in->function &&
           old->operand_count == in->operand_count &&
           memcmp(old->operands, in->operands, sizeof in->operands) == 0 && e->subjects[earlier] == subject &&
           (in->kind != TN_DO_CONSTANT || old->constant.integer == in->constant.integer) &&
           (in->kind != TN_DO_INDEX || old->check.limit == in->check.limit) &&
           (!position || tn_same_position(e->loops.count, &e->positions[earlier], position));
}

static int add(emitter *e, tn_instruction instruction, const tn_position *position, tn_value subject)
{
    for (int i = 0; i < instruction.operand_count; i++) {
        if (instruction.operands[i] == GIVE_UP)
            return GIVE_UP;
    }
    for (int i = 0; i < e->instruction_count; i++) {
        if (same_instruction(e, i, &instruction, position, subject))
            return i;
    }
    /* The last instruction and the last access are kept for the store. */
    int reserved = instruction.kind != TN_DO_STORE;
    e->access_count += instruction.kind == TN_DO_LOAD || instruction.kind == TN_DO_STORE;
    if (e->instruction_count + reserved >= TN_MAX_INSTRUCTIONS ||
        e->access_count + reserved > TN_MAX_ACCESSES)
        return make_room(e);
    if (position)
        e->positions[e->instruction_count] = *position;
    e->subjects[e->instruction_count] = subject;
    e->instructions[e->instruction_count] = instruction;
    return e->instruction_count++;
}

static int add_constant(emitter *e, tn_dtype dtype, tn_scalar value)
{
    return add(e, (tn_instruction){TN_DO_CONSTANT, dtype, .constant = value}, NULL, NULL);
}

static int add_position(emitter *e, const tn_position *position)
{
    return add(e, (tn_instruction){TN_DO_POSITION, TN_I64}, position, NULL);
}

static int add_size(emitter *e, tn_size size)
{
    tn_index nowhere = tn_counting_index(e->sizes, &e->loops, 0);
    size = nowhere.position.offset = tn_size_resolve(e->sizes, size);
    return size->is_constant ? add_constant(e, TN_I64, (tn_scalar){.integer = size->example})
                             : add_position(e, &nowhere.position);
}

static int add_function(emitter *e, tn_function function, tn_dtype dtype, int x, int y, int z)
{
    return add(
        e, (tn_instruction){TN_DO_FUNCTION, dtype, function, tn_functions[function].operand_count, {x, y, z}},
        NULL, NULL);
}

/* ---- Primitives ---- */

static int emit_sizes(emitter *e, tn_value node, const tn_index *index)
{
    int value = add_size(e, node->sizes[0]);
    for (int k = 1; k < node->size_count && value != GIVE_UP; k++) {
        int at = add_position(e, &index->position);
        int wanted = at == GIVE_UP ? at : add_constant(e, TN_I64, (tn_scalar){.integer = k});
        int chosen = add_function(e, TN_EQUAL, TN_BOOL, at, wanted, 0);
        int element = chosen == GIVE_UP ? chosen : add_size(e, node->sizes[k]);
        value = add_function(e, TN_SELECT, TN_I64, chosen, element, value);
    }
    return node->dtype == TN_I64 ? value : add_function(e, TN_CAST, node->dtype, value, 0, 0);
}

static int emit_function(emitter *e, tn_value node, const tn_index *index, path way)
{
    /* The cube in GELU is far quicker as two products, which round a little differently. */
    tn_scalar power;
    bool is_cube = tn_is_function(node, TN_POW) && tn_is_float(node->dtype) &&
                   !e->fusion->nodes[node->id].exact && tn_is_uniform(e->sizes, node->inputs[1], &power) &&
                   power.real == 3;
    int operands[3] = {0};
    for (int i = 0; i < (is_cube ? 1 : node->input_count); i++) {
        operands[i] = emit(e, node->inputs[i], *index, way);
        if (operands[i] == GIVE_UP)
            return GIVE_UP;
    }
    if (is_cube)
        return add_function(e, TN_MUL, node->dtype,
                            add_function(e, TN_MUL, node->dtype, operands[0], operands[0], 0), operands[0],
                            0);
    return add_function(e, node->attributes.function, node->dtype, operands[0], operands[1], operands[2]);
}

static int emit_gather(emitter *e, tn_value node, const tn_index *index, path way)
{
    tn_window data = tn_window_on(e->fusion, node->inputs[0]);
    tn_layout followed = {.shape = tn_shape_of(node), .offset = data.layout.offset};
    for (int axis = 0; axis < node->rank; axis++)
        followed.strides[axis] = e->sizes->zero;

    tn_instruction load = {TN_DO_LOAD, node->dtype};
    const tn_value *indices = node->inputs + 1;
    for (int axis = 0; axis < node->inputs[0]->rank; axis++) {
        int follows = (int)node->attributes.gather.follows[axis];
        tn_size stride = data.layout.strides[axis];
        if (follows != TN_INDEXED) {
            followed.strides[follows] = tn_size_add(e->sizes, followed.strides[follows], stride);
            continue;
        }
        tn_instruction check = {TN_DO_INDEX, TN_I64, .operand_count = 1,
                                .operands = {emit(e, *indices++, *index, way)},
                                .check = {data.layout.shape.dims[axis], node->attributes.gather.wraps}};
        int term = add(e, check, NULL, node);
        if (term != GIVE_UP && stride != e->sizes->one)
            term = add_function(e, TN_MUL, TN_I64, term, add_size(e, stride), 0);
        load.operands[0] =
            load.operand_count ? add_function(e, TN_ADD, TN_I64, load.operands[0], term, 0) : term;
        load.operand_count = 1;
        if (load.operands[0] == GIVE_UP)
            return GIVE_UP;
    }
    tn_index place = *index;
    return follow(e, node, &followed, &place) ? add(e, load, &place.position, data.base) : GIVE_UP;
}

/* Makes the kernel's rows those of the reduction, if it can. Returns whether they already were. */
static bool claim_rows(emitter *e, tn_value node, const tn_index *index, path way)
{
    tn_loops *loops = &e->loops;
    tn_value x = node->inputs[0];
    tn_axes axes = node->attributes.reduce.axes;
    uint32_t still = 0; /* the loops along which the same result is needed */
    tn_size repeats = e->sizes->one;
    for (int loop = 0; loop < loops->count; loop++) {
        if (index->position.strides[loop] == e->sizes->zero) {
            still |= 1u << loop;
            repeats = tn_size_multiply(e->sizes, repeats, loops->extents[loop]);
        }
    }
    bool fits = repeats == tn_size_of_axes(e->sizes, x, axes);
    if (fits && still == loops->reduced)
        return true;
    bool undecided = e->may_reduce && !loops->reduced;
    if (undecided && fits) {
        loops->reduced = still; /* as in a norm, whose every element needs its row's sum */
    } else if (undecided && !still && loops->count + __builtin_popcount(axes) <= TN_MAX_LOOPS) {
        for (int axis = 0; axis < x->rank; axis++) {
            if (axes & TN_AXIS(axis)) {
                loops->reduced |= 1u << loops->count;
                loops->extents[loops->count++] = tn_size_resolve(e->sizes, x->dims[axis]);
            }
        }
    } else {
        /* Storing the last value of the row keeps reductions that belong together in one kernel. */
        store_instead(e, way.row_value == e->root ? node : way.row_value);
    }
    return false;
}

static int emit_reduce(emitter *e, tn_value node, tn_index index, path way)
{
    tn_value x = node->inputs[0];
    /* A guard made after the node was built may have left its rows one element long, with no loop. */
    if (tn_size_is(e->sizes, tn_size_of_axes(e->sizes, x, node->attributes.reduce.axes), 1))
        return emit(e, x, index, way);
    if (!claim_rows(e, node, &index, way))
        return GIVE_UP;
    tn_layout rows = tn_dense_layout(e->sizes, x->rank, x->dims), within_row = rows;
    for (int axis = 0; axis < x->rank; axis++)
        (node->attributes.reduce.axes & TN_AXIS(axis) ? &rows : &within_row)->shape.dims[axis] =
            e->sizes->one;
    tn_index element = tn_counting_index(e->sizes, &e->loops, e->loops.reduced);
    if (!follow(e, node, &rows, &index) || !follow(e, node, &within_row, &element))
        return GIVE_UP;
    for (int loop = 0; loop < e->loops.count; loop++) {
        if (e->loops.reduced >> loop & 1)
            index.position.strides[loop] = element.position.strides[loop];
    }
    index.backwards &= ~e->loops.reduced;
    int operand = emit(e, x, index, (path){way.depth, NULL});
    return add(e, (tn_instruction){TN_DO_REDUCE, node->dtype, node->attributes.reduce.function, 1, {operand}},
               NULL, NULL);
}

static int emit_view(emitter *e, tn_value node, tn_index index, path way)
{
    tn_layout layout = tn_view_layout(e->sizes, node);
    if (!follow(e, node, &layout, &index))
        return GIVE_UP;
    return emit(e, node->inputs[0], index,
                (path){way.depth, tn_keeps_order(e->sizes, node) ? way.row_value : NULL});
}

static int emit_inline(emitter *e, tn_value node, const tn_index *index, path way)
{
    if (node->primitive == TN_RESHAPE)
        return emit(e, node->inputs[0], *index, way);
    if (node->primitive == TN_VIEW)
        return emit_view(e, node, *index, way);
    if (node->primitive == TN_IOTA)
        return add_position(e, &index->position);
    if (node->primitive == TN_SIZES)
        return emit_sizes(e, node, index);
    if (!way.row_value)
        way.row_value = node;
    if (node->primitive == TN_GATHER)
        return emit_gather(e, node, index, way);
    int value =
        node->primitive == TN_REDUCE ? emit_reduce(e, node, *index, way) : emit_function(e, node, index, way);
    bool must_round =
        tn_is_half(node->dtype) && e->fusion->nodes[node->id].exact && !tn_is_function(node, TN_CAST);
    return must_round ? add_function(e, TN_CAST, node->dtype, value, 0, 0) : value;
}

static int emit(emitter *e, tn_value node, tn_index index, path way)
{
    tn_scalar constant;
    if (tn_is_uniform(e->sizes, node, &constant))
        return add_constant(e, node->dtype, constant);
    if (e->fusion->nodes[node->id].stored && !(node == e->root && e->recompute_root))
        return add(e, (tn_instruction){TN_DO_LOAD, node->dtype}, &index.position, node);
    for (int i = 0; i < e->visit_count; i++) {
        if (e->visits[i].node == node &&
            tn_same_position(e->loops.count, &e->visits[i].position, &index.position))
            return e->visits[i].instruction;
    }
    if (++way.depth > DEEPEST_INLINING)
        return store_instead(e, node);
    tn_value outer = e->being_inlined;
    if (node != e->root && !tn_only_moves(node))
        e->being_inlined = node;
    int before = e->instruction_count, value = emit_inline(e, node, &index, way);
    e->being_inlined = outer;
    if (value == GIVE_UP)
        return GIVE_UP;
    if (node != e->root && e->instruction_count > before + 1)
        e->last_inlined = node;
    if (e->visit_count == MOST_VISITS)
        return make_room(e);
    e->visits[e->visit_count++] = (visit){node, index.position, value};
    return value;
}

/* ---- Kernels ---- */

static emitter *start(tn_fusion *f, tn_value root, const tn_shape *shape)
{
    if (!f->emitter)
        f->emitter = TN_NEW(f->arena, emitter, 1);
    emitter *e = f->emitter;
    e->fusion = f;
    e->sizes = f->sizes;
    e->root = root;
    e->loops = (tn_loops){0};
    for (int axis = 0; axis < shape->rank; axis++) {
        if (!tn_size_is(f->sizes, shape->dims[axis], 1))
            e->loops.extents[e->loops.count++] = tn_size_resolve(f->sizes, shape->dims[axis]);
    }
    return e;
}

/* Starts an attempt, and returns the index that counts through the `count` elements of the root. */
static tn_index restart(emitter *e, tn_size count)
{
    e->instruction_count = e->access_count = e->visit_count = 0;
    e->last_inlined = NULL;
    /* Reduced loops are either among the root's own, or were added after them. */
    bool all_its_own = tn_size_product(e->sizes, e->loops.extents, e->loops.count) == count;
    return tn_counting_index(e->sizes, &e->loops, all_its_own ? ~0u : ~e->loops.reduced);
}

static void list_origins(const emitter *e, tn_kernel *kernel)
{
    const tn_origin *origins[MOST_VISITS];
    for (int i = 0; i < e->visit_count; i++) {
        tn_value node = e->visits[i].node;
        bool is_new = node->origin && !tn_only_moves(node);
        for (int k = kernel->origin_count - 1; is_new && k >= 0; k--)
            is_new = origins[k] != node->origin;
        if (is_new)
            origins[kernel->origin_count++] = node->origin;
    }
    kernel->origins = TN_COPY(e->fusion->arena, origins, kernel->origin_count);
}

/* Copies the attempt out, and only now claims the buffers that it reads. */
static tn_kernel *finish(emitter *e, int stored_buffer)
{
    tn_fusion *f = e->fusion;
    tn_kernel *kernel = TN_NEW(f->arena, tn_kernel, 1);
    kernel->instruction_count = e->instruction_count;
    kernel->instructions = TN_COPY(f->arena, e->instructions, e->instruction_count);
    kernel->accesses = TN_NEW(f->arena, tn_access, e->access_count);
    for (int i = 0; i < kernel->instruction_count; i++) {
        tn_instruction *in = &kernel->instructions[i];
        if (in->kind == TN_DO_POSITION) {
            in->position = TN_COPY(f->arena, &e->positions[i], 1);
        } else if (in->kind == TN_DO_INDEX) {
            in->check.site = f->plan->check_sites.count;
            TN_PUSH(f->arena, &f->plan->check_sites, e->subjects[i]->origin);
        } else if (in->kind == TN_DO_LOAD || in->kind == TN_DO_STORE) {
            in->access = kernel->access_count++;
            kernel->accesses[in->access] = (tn_access){
                in->kind == TN_DO_LOAD ? tn_buffer_of(f, e->subjects[i]) : stored_buffer, e->positions[i]};
        }
    }
    list_origins(e, kernel);
    tn_finish_kernel(f->sizes, &e->loops, kernel);
    return kernel;
}

tn_kernel *tn_emit_kernel(tn_fusion *f, tn_value value, bool recompute, const tn_destination *destination)
{
    emitter *e = start(f, value, &destination->layout.shape);
    e->recompute_root = recompute;
    e->may_reduce = true;
    for (;;) {
        tn_index index = restart(e, tn_element_size_count(f->sizes, value)), place = index;
        tn_instruction store = {TN_DO_STORE, value->dtype, .operand_count = 1,
                                .operands = {emit(e, value, index, (path){0})}};
        if (store.operands[0] != GIVE_UP && follow(e, NULL, &destination->layout, &place) &&
            add(e, store, &place.position, NULL) != GIVE_UP)
            return finish(e, destination->buffer);
    }
}

void tn_emit_bias(tn_fusion *f, tn_step *step)
{
    tn_value bias = step->node->inputs[tn_bias_input(step->node)];
    tn_layout varying = tn_dense_layout(f->sizes, 4, bias->dims);
    for (int axis = 0; axis < 4; axis++) {
        if (axis < 3 && bias->primitive == TN_VIEW && bias->attributes.source_axes[axis] == TN_BROADCAST)
            varying.shape.dims[axis] = f->sizes->one;
        step->bias_dims[axis] = varying.shape.dims[axis];
    }
    emitter *e = start(f, bias, &varying.shape);
    e->recompute_root = e->may_reduce = false;
    for (int value = GIVE_UP; value == GIVE_UP;) {
        tn_index index = restart(e, tn_size_product(f->sizes, step->bias_dims, 4));
        value = follow(e, NULL, &varying, &index) ? emit(e, bias, index, (path){0}) : GIVE_UP;
        if (value != GIVE_UP && (value != e->instruction_count - 1 || bias->dtype != TN_F32))
            value = add_function(e, TN_CAST, TN_F32, value, 0, 0);
    }
    step->bias = finish(e, -1);
}
