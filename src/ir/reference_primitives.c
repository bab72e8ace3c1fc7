/* What each primitive means, written for clarity and never for speed. */
#include <math.h>

#include "ir/random.h"
#include "ir/reference.h"

typedef struct call {
    tn_arena *arena;
    tn_value node;
    const tn_array *inputs;
    const int64_t *sizes;
    tn_array *result;
} call;

void tn_array_read(tn_array *array, const void *data)
{
    for (int64_t i = 0; i < array->count; i++)
        array->elements[i] = tn_scalar_load(array->dtype, data, i);
}

void tn_array_write(const tn_array *array, void *data)
{
    for (int64_t i = 0; i < array->count; i++)
        tn_scalar_store(array->dtype, data, i, array->elements[i]);
}

static void coordinates_of(int rank, const int64_t *shape, int64_t index, int64_t *coordinates)
{
    for (int axis = rank - 1; axis >= 0; axis--) {
        coordinates[axis] = index % shape[axis];
        index /= shape[axis];
    }
}

static tn_scalar element_at(const call *c, const tn_array *array, const int64_t *coordinates)
{
    int64_t index = 0;
    for (int axis = 0; axis < array->rank; axis++) {
        if (coordinates[axis] < 0 || coordinates[axis] >= array->shape[axis])
            tn_raise(c->arena, TENON_INTERNAL_ERROR,
                     "a %s reaches outside its source; this is a fault in Tenon", tn_primitive_name(c->node));
        index = index * array->shape[axis] + coordinates[axis];
    }
    return array->elements[index];
}

static tn_scalar rounded(const call *c, double value)
{
    return tn_scalar_cast((tn_scalar){.real = value}, TN_F64, c->result->dtype);
}

static tn_scalar wrapped(const call *c, int64_t value)
{
    return tn_scalar_cast((tn_scalar){.integer = value}, TN_I64, c->result->dtype);
}

static int64_t checked_index(const call *c, int64_t index, int64_t size, bool wraps)
{
    if (index < (wraps ? -size : 0) || index >= size) {
        tenon_error error;
        tn_index_error(&error, c->node->origin, index, size);
        tn_raise_error(c->arena, &error);
    }
    return index < 0 ? index + size : index;
}

/* ---- Primitives that give one element at a time, from its index and coordinates ---- */

static tn_scalar apply_function(const call *c, int64_t index)
{
    tn_scalar operands[3] = {{0}};
    for (int i = 0; i < c->node->input_count; i++)
        operands[i] = c->inputs[i].elements[index];
    return tn_function_apply(c->node->attributes.function, c->inputs[c->node->input_count - 1].dtype,
                             c->result->dtype, operands);
}

static tn_scalar view(const call *c, const int64_t *at)
{
    int64_t from[TN_MAX_RANK] = {0};
    for (int axis = 0; axis < c->inputs[0].rank; axis++)
        from[axis] = c->sizes[c->result->rank + axis];
    for (int axis = 0; axis < c->result->rank; axis++) {
        if (c->node->attributes.source_axes[axis] != TN_BROADCAST)
            from[c->node->attributes.source_axes[axis]] += c->sizes[axis] * at[axis];
    }
    return element_at(c, &c->inputs[0], from);
}

static tn_scalar concat(const call *c, int64_t *at)
{
    int axis = c->node->attributes.axis;
    const tn_array *piece = c->inputs;
    for (; at[axis] >= piece->shape[axis]; piece++)
        at[axis] -= piece->shape[axis];
    return element_at(c, piece, at);
}

static tn_scalar gather(const call *c, int64_t index, const int64_t *at)
{
    const tn_array *data = &c->inputs[0], *indices = &c->inputs[1];
    int64_t from[TN_MAX_RANK] = {0};
    for (int axis = 0; axis < data->rank; axis++) {
        int follows = (int)c->node->attributes.gather.follows[axis];
        from[axis] = follows != TN_INDEXED
                         ? at[follows]
                         : checked_index(c, (indices++)->elements[index].integer, data->shape[axis],
                                         c->node->attributes.gather.wraps);
    }
    return element_at(c, data, from);
}

static tn_scalar matmul(const call *c, int64_t index)
{
    int last = c->result->rank - 1;
    int64_t m = c->result->shape[last - 1], n = c->result->shape[last], k = c->inputs[0].shape[last];
    const tn_scalar *row = c->inputs[0].elements + index / n * k;
    const tn_scalar *column = c->inputs[1].elements + index / (m * n) * k * n + index % n;
    if (tn_is_float(c->result->dtype)) {
        double sum = 0;
        for (int64_t i = 0; i < k; i++)
            sum += row[i].real * column[i * n].real;
        return rounded(c, sum);
    }
    uint64_t sum = 0, row_zero = 0, column_zero = 0;
    if (c->node->primitive == TN_BYTE_MATMUL) {
        row_zero = (uint64_t)c->inputs[2].elements[index / n].integer;
        column_zero = (uint64_t)c->inputs[3].elements[index / (m * n) * n + index % n].integer;
    }
    for (int64_t i = 0; i < k; i++)
        sum += ((uint64_t)row[i].integer - row_zero) * ((uint64_t)column[i * n].integer - column_zero);
    return wrapped(c, (int64_t)sum);
}

static tn_scalar block_matmul(const call *c, int64_t row, int64_t column)
{
    const tn_array *x = &c->inputs[0], *codes = &c->inputs[TN_BLOCK_CODES];
    int bits = c->node->attributes.blocks.bits;
    int64_t k = x->shape[1], blocks = codes->shape[1], block_bytes = codes->shape[2];
    double sum = 0;
    for (int64_t i = 0; i < k; i++) {
        int64_t byte = column * blocks * block_bytes + i * bits / 8, block = byte / block_bytes;
        int64_t code = codes->elements[byte].integer >> (i * bits % 8) & ((1 << bits) - 1);
        double zero = c->node->input_count > TN_BLOCK_ZERO_POINTS
                          ? c->inputs[TN_BLOCK_ZERO_POINTS].elements[block].real
                          : 1 << (bits - 1);
        sum += x->elements[row * k + i].real * ((double)code - zero) *
               c->inputs[TN_BLOCK_SCALES].elements[block].real;
    }
    return rounded(c, sum);
}

static tn_scalar convolution(const call *c, const int64_t *at)
{
    const tn_array *x = &c->inputs[0], *filter = &c->inputs[1];
    const tn_attributes *a = &c->node->attributes;
    int64_t taps = filter->count / filter->shape[0];
    int64_t group = at[1] / (filter->shape[0] / a->convolution.groups);
    bool of_bytes = c->node->primitive == TN_BYTE_CONVOLUTION;
    double sum = 0;
    for (int64_t tap = at[1] * taps; tap < (at[1] + 1) * taps; tap++) {
        int64_t from[TN_MAX_RANK] = {0};
        coordinates_of(filter->rank, filter->shape, tap, from);
        from[0] = at[0];
        from[1] += group * filter->shape[1];
        bool inside = true;
        for (int axis = 2; axis < x->rank; axis++) {
            from[axis] = at[axis] * a->convolution.strides[axis - 2] +
                         from[axis] * a->convolution.dilations[axis - 2] - c->sizes[axis - 2];
            inside &= from[axis] >= 0 && from[axis] < x->shape[axis];
        }
        if (!of_bytes)
            sum += (inside ? element_at(c, x, from).real : 0) * filter->elements[tap].real;
        else if (inside)
            sum += (double)((element_at(c, x, from).integer - c->inputs[2].elements[0].integer) *
                            (filter->elements[tap].integer - c->inputs[3].elements[at[1]].integer));
    }
    return of_bytes ? wrapped(c, (int64_t)sum) : rounded(c, sum);
}

static tn_scalar element_of(const call *c, int64_t index)
{
    switch (c->node->primitive) {
    case TN_CONSTANT: return tn_scalar_load(c->result->dtype, c->node->attributes.constant.data, index);
    case TN_SIZES: return (tn_scalar){.integer = c->sizes[index]};
    case TN_IOTA: return (tn_scalar){.integer = index};
    case TN_ELEMENTWISE: return apply_function(c, index);
    case TN_RESHAPE: return c->inputs[0].elements[index];
    case TN_BYTE_MATMUL:
    case TN_MATMUL: return matmul(c, index);
    default: break;
    }
    int64_t at[TN_MAX_RANK] = {0};
    coordinates_of(c->result->rank, c->result->shape, index, at);
    switch (c->node->primitive) {
    case TN_VIEW: return view(c, at);
    case TN_CONCAT: return concat(c, at);
    case TN_GATHER: return gather(c, index, at);
    case TN_BLOCK_MATMUL: return block_matmul(c, at[0], at[1]);
    default: return convolution(c, at);
    }
}

/* ---- Primitives that work along axes ---- */

/* The elements of the first input that differ only on some axes. */
typedef struct row {
    const tn_scalar *x;
    int64_t first;
    const int64_t *offsets;
    int64_t length;
} row;

static double row_element(const row *r, int64_t i)
{
    return r->x[r->first + r->offsets[i]].real;
}

static int64_t count_along(const tn_array *x, tn_axes axes)
{
    int64_t count = 1;
    for (int axis = 0; axis < x->rank; axis++)
        count *= axes & TN_AXIS(axis) ? x->shape[axis] : 1;
    return count;
}

/* The place in `x` of the index'th point of these axes, with the others at 0. */
static int64_t offset_along(const tn_array *x, tn_axes axes, int64_t index)
{
    int64_t offset = 0, stride = 1;
    for (int axis = x->rank - 1; axis >= 0; stride *= x->shape[axis--]) {
        /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): ranks are at most 16 */
        if (axes & TN_AXIS(axis)) {
            offset += index % x->shape[axis] * stride;
            index /= x->shape[axis];
        }
    }
    return offset;
}

static tn_scalar reduce_row(const call *c, const row *r)
{
    tn_function function = c->node->attributes.reduce.function;
    tn_dtype wide = tn_is_float(c->result->dtype) ? TN_F64 : c->result->dtype;
    tn_scalar pair[2] = {tn_reduction_identity(function, wide)};
    for (int64_t i = 0; i < r->length; i++) {
        pair[1] = r->x[r->first + r->offsets[i]];
        pair[0] = tn_function_apply(function, wide, wide, pair);
    }
    return tn_scalar_cast(pair[0], wide, c->result->dtype);
}

/* log softmax(x) = (x - peak) - log_sum */
typedef struct softmax_terms {
    double peak, log_sum;
} softmax_terms;

static softmax_terms softmax_terms_of(const row *r)
{
    double peak = -INFINITY, sum = 0;
    for (int64_t i = 0; i < r->length; i++)
        peak = fmax(peak, row_element(r, i));
    for (int64_t i = 0; i < r->length; i++)
        sum += exp(row_element(r, i) - peak);
    return (softmax_terms){peak, log(sum)};
}

static double log_probability(const row *r, softmax_terms terms, int64_t i)
{
    return (row_element(r, i) - terms.peak) - terms.log_sum;
}

static void softmax_row(const call *c, const row *r)
{
    softmax_terms terms = softmax_terms_of(r);
    for (int64_t i = 0; i < r->length; i++) {
        double value = log_probability(r, terms, i);
        c->result->elements[r->first + r->offsets[i]] =
            rounded(c, c->node->primitive == TN_SOFTMAX ? exp(value) : value);
    }
}

static void normalize_row(const call *c, const row *r)
{
    double mean = 0, power = 0;
    for (int64_t i = 0; c->node->attributes.normalize.centered && i < r->length; i++)
        mean += row_element(r, i);
    mean /= (double)r->length;
    for (int64_t i = 0; i < r->length; i++)
        power += pow(row_element(r, i) - mean, 2);
    double spread = sqrt(power / (double)r->length + c->node->attributes.normalize.epsilon);
    for (int64_t i = 0; i < r->length; i++)
        c->result->elements[r->first + r->offsets[i]] = rounded(c, (row_element(r, i) - mean) / spread);
}

static void along_axes(const call *c, tn_axes axes)
{
    const tn_array *x = &c->inputs[0];
    int64_t length = count_along(x, axes), *offsets = TN_NEW(c->arena, int64_t, length);
    for (int64_t i = 0; i < length; i++)
        offsets[i] = offset_along(x, axes, i);
    for (int64_t index = 0, rows = count_along(x, ~axes); index < rows; index++) {
        row r = {x->elements, offset_along(x, ~axes, index), offsets, length};
        if (c->node->primitive == TN_REDUCE) {
            c->result->elements[index] = reduce_row(c, &r);
        } else if (c->node->primitive == TN_CROSS_ENTROPY) {
            int64_t label = checked_index(c, c->inputs[1].elements[index].integer, length, false);
            c->result->elements[index] = rounded(c, -log_probability(&r, softmax_terms_of(&r), label));
        } else if (c->node->primitive == TN_NORMALIZE) {
            normalize_row(c, &r);
        } else {
            softmax_row(c, &r);
        }
    }
}

static void scatter(const call *c)
{
    const tn_array *updates = &c->inputs[1];
    tn_function function = c->node->attributes.function;
    int64_t columns = c->result->shape[1];
    memcpy(c->result->elements, c->inputs[0].elements, (size_t)c->result->count * sizeof(tn_scalar));
    for (int64_t i = 0; i < updates->count; i++) {
        int64_t to = checked_index(c, c->inputs[2].elements[i / columns].integer, c->result->shape[0], false);
        tn_scalar *element = &c->result->elements[to * columns + i % columns];
        tn_scalar pair[] = {*element, updates->elements[i]};
        *element = function == TN_SELECT ? pair[1]
                                         : tn_function_apply(function, updates->dtype, updates->dtype, pair);
    }
}

/* The weights of one query, which is counted through the heads and the batch. */
static void attention_weights(const call *c, int64_t query, tn_scalar *weights, int64_t *offsets)
{
    const tn_array *q = &c->inputs[0], *k = &c->inputs[1];
    const tn_attributes *a = &c->node->attributes;
    int64_t depth = q->shape[3], keys = k->shape[2], head = query / q->shape[2];
    for (int64_t key = 0; key < keys; key++) {
        double product = 0;
        for (int64_t i = 0; i < depth; i++)
            product +=
                q->elements[query * depth + i].real * k->elements[(head * keys + key) * depth + i].real;
        double bias = c->node->input_count > 3 ? c->inputs[3].elements[query * keys + key].real : 0;
        weights[key].real = bias == -INFINITY ? bias : a->attention.scale * product + bias;
        offsets[key] = key;
    }
    row r = {weights, 0, offsets, keys};
    softmax_terms terms = softmax_terms_of(&r);
    for (int64_t key = 0; key < keys; key++) {
        double weight = exp(log_probability(&r, terms, key)), ratio = a->attention.dropout;
        bool dropped =
            ratio > 0 && tn_random((uint64_t)(query * keys + key), (uint64_t)c->sizes[0]) < (float)ratio;
        weights[key].real =
            dropped || (isnan(weight) && a->attention.nan_weights_are_zero) ? 0 : weight / (1 - ratio);
    }
}

static void attention(const call *c)
{
    const tn_array *q = &c->inputs[0], *v = &c->inputs[2];
    int64_t heads = q->shape[1], queries = q->shape[2], keys = v->shape[2], width = v->shape[3];
    tn_scalar *weights = TN_NEW(c->arena, tn_scalar, keys);
    int64_t *offsets = TN_NEW(c->arena, int64_t, keys);
    for (int64_t query = 0; query < q->shape[0] * heads * queries; query++) {
        int64_t head = query / queries; /* counted through the batch */
        attention_weights(c, query, weights, offsets);
        tn_scalar *out =
            c->result->elements + ((head / heads * queries + query % queries) * heads + head % heads) * width;
        for (int64_t i = 0; i < width; i++) {
            double sum = 0;
            for (int64_t key = 0; key < keys; key++)
                sum += weights[key].real * v->elements[(head * keys + key) * width + i].real;
            out[i] = rounded(c, sum);
        }
    }
}

static void scan(const call *c)
{
    const tn_array *x = &c->inputs[0];
    tn_dtype wide = tn_is_float(x->dtype) ? TN_F64 : x->dtype;
    int64_t length = x->shape[1], inner = x->shape[2];
    for (int64_t line = 0; line < x->shape[0] * inner; line++) {
        tn_scalar pair[2];
        for (int64_t i = 0; i < length; i++) {
            int64_t at = (line / inner * length + i) * inner + line % inner;
            pair[1] = x->elements[at];
            pair[0] = i ? tn_function_apply(c->node->attributes.function, wide, wide, pair) : pair[1];
            c->result->elements[at] = tn_scalar_cast(pair[0], wide, x->dtype);
        }
    }
}

static bool is_smaller(tn_dtype dtype, tn_scalar x, tn_scalar y)
{
    if (tn_is_float(dtype) && isnan(y.real))
        return !isnan(x.real);
    return tn_function_apply(TN_LESS, dtype, TN_BOOL, (tn_scalar[]){x, y}).integer;
}

/* Inserts each element in turn among the first ones so far. */
static void sort(const call *c)
{
    const tn_array *x = &c->inputs[0];
    int64_t length = x->shape[1], count = c->result->shape[1];
    bool descending = c->node->attributes.descending;
    for (int64_t line = 0; line < x->shape[0]; line++) {
        const tn_scalar *keys = x->elements + line * length;
        tn_scalar *places = c->result->elements + line * count;
        for (int64_t i = 0; i < length; i++) {
            int64_t to = i < count ? i : count;
            for (; to > 0; to--) {
                tn_scalar earlier = keys[places[to - 1].integer];
                if (!is_smaller(x->dtype, descending ? earlier : keys[i], descending ? keys[i] : earlier))
                    break;
                if (to < count)
                    places[to] = places[to - 1];
            }
            if (to < count)
                places[to].integer = i;
        }
    }
}

static tenon_tensor tensor_like(const call *c, const tn_array *array)
{
    return (tenon_tensor){
        .dtype = array->dtype,
        .rank = array->rank,
        .shape = array->shape,
        .data = tn_arena_allocate(c->arena, (size_t)array->count, tenon_dtype_size(array->dtype))};
}

static void host(const call *c)
{
    tenon_tensor *operands = TN_NEW(c->arena, tenon_tensor, c->node->input_count);
    for (int i = 0; i < c->node->input_count; i++) {
        operands[i] = tensor_like(c, &c->inputs[i]);
        tn_array_write(&c->inputs[i], operands[i].data);
    }
    tenon_tensor result = tensor_like(c, c->result);
    tenon_error error;
    if (tn_call_host(c->node, &(tn_host_call){c->arena, NULL, operands, c->node->input_count, &result},
                     &error))
        tn_raise_error(c->arena, &error);
    tn_array_read(c->result, result.data);
}

void tn_evaluate_primitive(tn_arena *arena, tn_value node, const tn_array *inputs, const int64_t *sizes,
                           tn_array *result)
{
    call c = {arena, node, inputs, sizes, result};
    if (result->count == 0)
        return;
    switch (node->primitive) {
    case TN_REDUCE: along_axes(&c, node->attributes.reduce.axes); break;
    case TN_SOFTMAX:
    case TN_LOG_SOFTMAX: along_axes(&c, node->attributes.axes); break;
    case TN_CROSS_ENTROPY: along_axes(&c, TN_AXIS(node->attributes.axis)); break;
    case TN_NORMALIZE: along_axes(&c, node->attributes.normalize.axes); break;
    case TN_ATTENTION: attention(&c); break;
    case TN_SCATTER: scatter(&c); break;
    case TN_SCAN: scan(&c); break;
    case TN_SORT: sort(&c); break;
    case TN_HOST: host(&c); break;
    default:
        for (int64_t index = 0; index < result->count; index++)
            result->elements[index] = element_of(&c, index);
    }
}
