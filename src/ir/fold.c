/* Two kinds of folding. A small node of constants is computed by the reference evaluator. A small integer
 * node of constants and size lists is computed in the algebra of sizes, which is how the Shape, Gather,
 * Concat and Where chains that exporters write leave nothing to run. */
#include "ir/fold.h"

#include "ir/reference.h"

/* Arithmetic on constants beyond this could overflow a size's coefficients, so it is left to the run. */
#define LARGEST_FOLDED_OPERAND ((int64_t)1 << 32)

/* The elements that one pass may read and write for its larger folds. The rest are left to the device. */
#define MOST_FOLD_WORK ((int64_t)1 << 22)

typedef struct folding {
    tn_builder *b;
    tn_value node;
    tn_array *inputs;
    int64_t *sizes;
    tn_array result;
} folding;

tn_size tn_element_as_size(tn_builder *b, tn_value x, int64_t index)
{
    if (x->primitive == TN_SIZES)
        return tn_size_resolve(b->sizes, x->sizes[index]);
    return tn_size_constant(b->sizes, tn_scalar_load(x->dtype, x->attributes.constant.data, index).integer);
}

static tn_array array_like(tn_builder *b, tn_value x)
{
    tn_array array = {.dtype = x->dtype, .rank = x->rank, .count = tn_static_count(b->sizes, x)};
    for (int axis = 0; axis < x->rank; axis++)
        tn_size_is_constant(b->sizes, x->dims[axis], &array.shape[axis]);
    array.elements = TN_NEW(b->arena, tn_scalar, array.count);
    return array;
}

static void evaluate(void *argument)
{
    folding *f = argument;
    tn_evaluate_primitive(f->b->arena, f->node, f->inputs, f->sizes, &f->result);
}

/* Runs the reference on the inputs' elements, or, for the first `symbolic_count`, on the ids of their
 * sizes. False if it finds an index out of range: that is an error only if the node ever runs. */
static bool run_reference(tn_builder *b, tn_value node, int symbolic_count, tn_array *out_result)
{
    folding f = {b, node, TN_NEW(b->arena, tn_array, node->input_count)};
    f.sizes = TN_NEW(b->arena, int64_t, node->size_count);
    f.result = array_like(b, node);
    for (int i = 0; i < node->size_count; i++) {
        if (!tn_size_is_constant(b->sizes, node->sizes[i], &f.sizes[i]))
            return false;
    }
    for (int i = 0; i < node->input_count; i++) {
        f.inputs[i] = array_like(b, node->inputs[i]);
        if (i >= symbolic_count)
            tn_array_read(&f.inputs[i], node->inputs[i]->attributes.constant.data);
        for (int64_t k = 0; i < symbolic_count && k < f.inputs[i].count; k++)
            f.inputs[i].elements[k].integer = tn_element_as_size(b, node->inputs[i], k)->id;
    }
    tenon_error error;
    tenon_status status = tn_try(b->arena, evaluate, &f, &error);
    if (status != TENON_OK && status != TENON_INVALID_ARGUMENT)
        tn_raise_error(b->arena, &error);
    *out_result = f.result;
    return status == TENON_OK;
}

static tn_value fold_constants(tn_builder *b, tn_value node)
{
    tn_array result;
    if (!run_reference(b, node, 0, &result))
        return NULL;
    void *data = tn_arena_allocate(b->arena, (size_t)result.count, tenon_dtype_size(node->dtype));
    tn_array_write(&result, data);
    tn_node constant = tn_sketch(TN_CONSTANT, node->dtype, node->rank, node->dims, NULL, 0);
    constant.attributes.constant.data = data;
    return tn_add_node(b, &constant);
}

static bool is_huge(tn_size a)
{
    return a->is_constant && (a->example > LARGEST_FOLDED_OPERAND || a->example < -LARGEST_FOLDED_OPERAND);
}

/* The function on sizes, with bools as 0 and 1, or NULL. */
static tn_size apply_to_sizes(tn_sizes *s, tn_function function, tn_dtype result_dtype,
                              const tn_size *operands)
{
    tn_size x = operands[0], y = operands[tn_functions[function].operand_count > 1];
    bool logical = result_dtype == TN_BOOL;
    if (function == TN_SELECT)
        return tn_size_if_less(s, s->zero, x, y, operands[2]);
    if (function == TN_CAST)
        return logical ? tn_size_if_equal(s, x, s->zero, s->zero, s->one) : x;
    if (is_huge(x) || is_huge(y))
        return NULL;
    switch (function) {
    case TN_NEG: return tn_size_times(s, x, -1);
    case TN_ABS: return tn_size_max(s, x, tn_size_times(s, x, -1));
    case TN_ADD: return tn_size_add(s, x, y);
    case TN_SUB: return tn_size_subtract(s, x, y);
    case TN_MUL: return tn_size_multiply(s, x, y);
    case TN_MIN: return tn_size_min(s, x, y);
    case TN_MAX: return tn_size_max(s, x, y);
    case TN_NOT: return logical ? tn_size_subtract(s, s->one, x) : NULL;
    case TN_AND: return logical ? tn_size_min(s, x, y) : NULL;
    case TN_OR: return logical ? tn_size_max(s, x, y) : NULL;
    case TN_EQUAL: return tn_size_if_equal(s, x, y, s->one, s->zero);
    case TN_LESS: return tn_size_if_less(s, x, y, s->one, s->zero);
    case TN_LESS_EQUAL: return tn_size_if_less(s, y, x, s->zero, s->one);
    case TN_DIV:
    case TN_REM: {
        /* Truncating is flooring only where nothing is negative. */
        if (!tn_size_ask_at_most(s, s->zero, x) || !tn_size_ask_at_most(s, s->one, y))
            return NULL;
        tn_size quotient = tn_size_floor_divide(s, x, y);
        return function == TN_DIV ? quotient : tn_size_subtract(s, x, tn_size_multiply(s, quotient, y));
    }
    default: return NULL;
    }
}

/* Whether the type holds the size without wrapping. */
static bool fits(tn_builder *b, tn_dtype dtype, tn_size size)
{
    if (dtype == TN_I64 || dtype == TN_BOOL)
        return true;
    return dtype == TN_I32 && tn_size_ask_at_most(b->sizes, tn_size_constant(b->sizes, INT32_MIN), size) &&
           tn_size_ask_at_most(b->sizes, size, tn_size_constant(b->sizes, INT32_MAX));
}

static bool fold_function(tn_builder *b, tn_value node, int count, tn_size *elements)
{
    for (int k = 0; k < count; k++) {
        tn_size operands[3] = {0};
        for (int i = 0; i < node->input_count; i++)
            operands[i] = tn_element_as_size(b, node->inputs[i], k);
        elements[k] = apply_to_sizes(b->sizes, node->attributes.function, node->dtype, operands);
        if (!elements[k] || !fits(b, node->dtype, elements[k]))
            return false;
    }
    return true;
}

static bool fold_whole_reduction(tn_builder *b, tn_value node, tn_size *element)
{
    tn_value x = node->inputs[0];
    tn_size pair[2] = {tn_element_as_size(b, x, 0)};
    for (int64_t k = 1; pair[0] && k < tn_static_count(b->sizes, x); k++) {
        pair[1] = tn_element_as_size(b, x, k);
        pair[0] = apply_to_sizes(b->sizes, node->attributes.reduce.function, node->dtype, pair);
    }
    *element = pair[0];
    return pair[0] && fits(b, node->dtype, pair[0]);
}

static bool fold_movement(tn_builder *b, tn_value node, int count, tn_size *elements)
{
    int moved_count = node->primitive == TN_GATHER ? 1 : node->input_count;
    for (int i = moved_count; i < node->input_count; i++) {
        if (node->inputs[i]->primitive != TN_CONSTANT)
            return false;
    }
    tn_array ids;
    if (!run_reference(b, node, moved_count, &ids))
        return false;
    for (int k = 0; k < count; k++)
        elements[k] = b->sizes->all.items[ids.elements[k].integer];
    return true;
}

static tn_value fold_sizes(tn_builder *b, tn_value node, int count)
{
    tn_size elements[TN_SMALL_COUNT];
    bool folded = false;
    switch (node->primitive) {
    case TN_ELEMENTWISE: folded = fold_function(b, node, count, elements); break;
    case TN_REDUCE: folded = count == 1 && fold_whole_reduction(b, node, elements); break;
    case TN_RESHAPE:
    case TN_VIEW:
    case TN_CONCAT:
    case TN_GATHER: folded = fold_movement(b, node, count, elements); break;
    default: break;
    }
    tn_node list = tn_sketch(TN_SIZES, node->dtype, node->rank, node->dims, NULL, 0);
    list.sizes = elements;
    list.size_count = count;
    return folded ? tn_add_node(b, &list) : NULL;
}

static bool can_afford(tn_builder *b, tn_value node, int64_t count)
{
    int64_t read = 0;
    for (int i = 0; i < node->input_count; i++)
        read += tn_static_count(b->sizes, node->inputs[i]);
    if (count <= TN_SMALL_COUNT && read <= (int64_t)TN_SMALL_COUNT * node->input_count)
        return true;
    int64_t work = tn_is_heavy(node) ? count * read : count + read;
    if (b->fold_work + work > MOST_FOLD_WORK)
        return false;
    b->fold_work += work;
    return true;
}

static bool is_foldable(tn_primitive primitive)
{
    /* Attention's gradient is defined by its formula, and the reference never sees it whole. */
    return primitive >= TN_SIZES && primitive < TN_IF && primitive != TN_ATTENTION_GRADIENT;
}

tn_value tn_fold(tn_builder *b, tn_value sketch)
{
    int64_t count = is_foldable(sketch->primitive) ? tn_static_count(b->sizes, sketch) : -1;
    if (count < 0 || (tn_is_convolution(sketch) && sketch->attributes.convolution.channels_last))
        return NULL;
    if (tn_keeps_order(b->sizes, sketch) && sketch->inputs[0]->primitive == TN_CONSTANT) {
        tn_node same_data = *sketch->inputs[0];
        same_data.rank = sketch->rank;
        same_data.dims = sketch->dims;
        return tn_add_node(b, &same_data);
    }

    /* Larger views and iotas cost a kernel less than the constants that they would become. So does a widened
     * weight, and a library takes a 16-bit product's bias only in that type. */
    bool constants = true, integers = !tn_is_float(sketch->dtype);
    bool is_cheap =
        sketch->primitive == TN_VIEW || sketch->primitive == TN_IOTA || tn_is_widened_weight(sketch);
    int64_t limit = is_cheap ? TN_SMALL_COUNT : b->fold_limit;
    for (int i = 0; i < sketch->input_count; i++) {
        tn_value input = sketch->inputs[i];
        if ((input->primitive != TN_CONSTANT && input->primitive != TN_SIZES) ||
            tn_static_count(b->sizes, input) > limit)
            return NULL;
        constants &= input->primitive == TN_CONSTANT;
        integers &= !tn_is_float(input->dtype) && input->dtype != TN_U64;
    }
    if (constants)
        return count <= limit && can_afford(b, sketch, count) ? fold_constants(b, sketch) : NULL;
    return integers && count <= TN_SMALL_COUNT ? fold_sizes(b, sketch, (int)count) : NULL;
}
