/* RNN, GRU and LSTM. Each direction is one loop over time, and only the cell differs.
 *
 * The inputs of all steps are projected by one product before the loop. 16-bit layers are computed in
 * float32, so that rounding does not build up in the state. */
#include "onnx/ops/ops.h"

enum { INPUT, INPUT_WEIGHTS, RECURRENT_WEIGHTS, BIASES, LENGTHS, INITIAL_STATES, PEEPHOLES = 7 };
enum { RNN, GRU, LSTM };

/* The hidden state, and an LSTM's cell state. */
#define MAX_STATES 2
#define MAX_ACTIVATIONS 3

typedef struct activation {
    const tn_activation *function;
    double alpha, beta;
} activation;

typedef struct direction direction;

/* Given this step's projected input [batch, gates·hidden] and the states, writes the next states. */
typedef void cell_step(tn_builder *b, const direction *d, tn_value input, const tn_value *states,
                       tn_value *next);

typedef struct cell {
    cell_step *step;
    int gate_count, state_count, activation_count;
    const char *activations[MAX_ACTIVATIONS]; /* the defaults */
} cell;

/* What all directions of a layer share. */
typedef struct layer {
    const tn_operation *op;
    const cell *cell;
    bool batch_first;
    int direction_count;
    tn_size steps, batch, hidden;
    tn_value x;       /* [steps, batch, features] */
    tn_value lengths; /* int64[batch, 1], or NULL */
    activation activations[2 * MAX_ACTIVATIONS];
} layer;

struct direction {
    const layer *layer;
    const activation *activations;
    bool backward;
    tn_value projected;      /* [steps, batch, gates·hidden], with the input's bias */
    tn_value weights;        /* [gates·hidden, hidden] */
    tn_value recurrent_bias; /* [gates·hidden], or NULL */
    tn_value peepholes;      /* [3·hidden], or NULL */
};

/* ---- Cells ---- */

/* `count` gates from `first` on, of those that lie side by side on `axis`. */
static tn_value gates_of(tn_builder *b, const direction *d, tn_value x, int axis, int first, int count)
{
    tn_size hidden = d->layer->hidden, start = tn_size_times(b->sizes, hidden, first);
    return tn_slice(b, x, axis, start, 1, tn_size_times(b->sizes, hidden, count));
}

static tn_value gate_of(tn_builder *b, const direction *d, tn_value x, int gate)
{
    return gates_of(b, d, x, x->rank - 1, gate, 1);
}

/* state·Rᵀ + Rb, for `count` gates from `first` on. */
static tn_value recur(tn_builder *b, const direction *d, tn_value state, int first, int count)
{
    tn_value y = tn_matmul(b, state, tn_swap_axes(b, gates_of(b, d, d->weights, 0, first, count), 0, 1));
    return d->recurrent_bias ? tn_binary(b, TN_ADD, y, gates_of(b, d, d->recurrent_bias, 0, first, count))
                             : y;
}

static tn_value activate(tn_builder *b, const activation *f, tn_value x)
{
    return f->function->apply(b, x, f->alpha, f->beta);
}

/* Activation `index` of a gate's input, which `clip` bounds. */
static tn_value open_gate(tn_builder *b, const direction *d, int index, tn_value x)
{
    const tn_onnx_attribute *clip = tn_attribute(b, d->layer->op, "clip", TN_ATTRIBUTE_FLOAT);
    if (clip && !(clip->floats[0] > 0))
        tn_fail(b, TENON_INVALID_MODEL, "clip is %g, but must be positive", clip->floats[0]);
    return activate(b, &d->activations[index], clip ? tn_clamp(b, x, -clip->floats[0], clip->floats[0]) : x);
}

static void rnn_step(tn_builder *b, const direction *d, tn_value input, const tn_value *states,
                     tn_value *next)
{
    next[0] = open_gate(b, d, 0, tn_binary(b, TN_ADD, input, recur(b, d, states[0], 0, 1)));
}

static void gru_step(tn_builder *b, const direction *d, tn_value input, const tn_value *states,
                     tn_value *next)
{
    enum { UPDATE, RESET, CANDIDATE };
    bool resets_last = tn_attribute_int(b, d->layer->op, "linear_before_reset", 0);
    tn_value hidden = states[0], recurrent = recur(b, d, hidden, UPDATE, resets_last ? 3 : 2), gates[2];
    for (int gate = UPDATE; gate <= RESET; gate++) {
        tn_value sum = gate_of(b, d, input, gate);
        gates[gate] = open_gate(b, d, 0, tn_binary(b, TN_ADD, sum, gate_of(b, d, recurrent, gate)));
    }
    tn_value recalled = resets_last ? tn_binary(b, TN_MUL, gates[RESET], gate_of(b, d, recurrent, CANDIDATE))
                                    : recur(b, d, tn_binary(b, TN_MUL, gates[RESET], hidden), CANDIDATE, 1);
    tn_value candidate = open_gate(b, d, 1, tn_binary(b, TN_ADD, gate_of(b, d, input, CANDIDATE), recalled));
    tn_value fresh = tn_binary(b, TN_MUL, tn_complement(b, gates[UPDATE]), candidate);
    next[0] = tn_binary(b, TN_ADD, fresh, tn_binary(b, TN_MUL, gates[UPDATE], hidden));
}

/* An LSTM's input, output or forget gate, which may look at the cell state through a peephole. */
static tn_value lstm_gate(tn_builder *b, const direction *d, tn_value sums, int gate, tn_value memory)
{
    tn_value sum = gate_of(b, d, sums, gate);
    if (d->peepholes)
        sum = tn_binary(b, TN_ADD, sum, tn_binary(b, TN_MUL, gate_of(b, d, d->peepholes, gate), memory));
    return open_gate(b, d, 0, sum);
}

static void lstm_step(tn_builder *b, const direction *d, tn_value input, const tn_value *states,
                      tn_value *next)
{
    enum { ADMIT, EMIT, FORGET, CANDIDATE };
    tn_value sums = tn_binary(b, TN_ADD, input, recur(b, d, states[0], 0, 4)), memory = states[1];
    tn_value admit = lstm_gate(b, d, sums, ADMIT, memory);
    tn_value forget = tn_attribute_int(b, d->layer->op, "input_forget", 0)
                          ? tn_complement(b, admit)
                          : lstm_gate(b, d, sums, FORGET, memory);
    tn_value fresh = tn_binary(b, TN_MUL, admit, open_gate(b, d, 1, gate_of(b, d, sums, CANDIDATE)));
    memory = tn_binary(b, TN_ADD, tn_binary(b, TN_MUL, forget, memory), fresh);
    tn_value emit = lstm_gate(b, d, sums, EMIT, memory);
    next[0] = tn_binary(b, TN_MUL, emit, activate(b, &d->activations[2], memory));
    next[1] = memory;
}

static const cell cells[] = {
    [RNN] = {rnn_step, 1, 1, 1, {"Tanh"}},
    [GRU] = {gru_step, 3, 1, 2, {"Sigmoid", "Tanh"}},
    [LSTM] = {lstm_step, 4, 2, 3, {"Sigmoid", "Tanh", "Tanh"}},
};

/* ---- One direction ---- */

/* Gives the next states, then the output. Past a sample's length its state stands still and its output is
 * zero, so a backward pass starts from the sample's own last step. */
static void build_step(tn_builder *b, void *closure, tn_size trip, const tn_value *states, tn_value *results)
{
    const direction *d = closure;
    const layer *l = d->layer;
    int state_count = l->cell->state_count;
    tn_size time =
        d->backward ? tn_size_subtract(b->sizes, tn_size_plus(b->sizes, l->steps, -1), trip) : trip;
    tn_value next[MAX_STATES];
    l->cell->step(b, d, tn_pick(b, d->projected, 0, time), states, next);

    tn_value running = l->lengths ? tn_binary(b, TN_LESS, tn_size_scalar(b, time), l->lengths) : NULL;
    for (int i = 0; i < state_count; i++)
        results[i] = running ? tn_select(b, running, next[i], states[i]) : next[i];
    results[state_count] = running ? tn_keep_where(b, running, next[0], 0) : next[0];
}

/* One direction's share of an input whose shape is [directions, dims...]; or NULL if it is left out. */
static tn_value share_of(tn_builder *b, const layer *l, tn_value x, int which, tn_shape dims,
                         const char *demand)
{
    if (!x)
        return NULL;
    tn_shape shape = {1, {tn_size_constant(b->sizes, l->direction_count)}};
    for (int i = 0; i < dims.rank; i++)
        tn_append_dim(b, &shape, dims.dims[i]);
    return tn_widen(b,
                    tn_pick(b, tn_checked_shape(b, x, shape, demand), 0, tn_size_constant(b->sizes, which)));
}

static direction read_direction(tn_builder *b, const layer *l, int which, bool backward)
{
    const tn_operation *op = l->op;
    tn_sizes *sizes = b->sizes;
    tn_size width = tn_size_times(sizes, l->hidden, l->cell->gate_count);
    direction d = {l, l->activations + (size_t)which * l->cell->activation_count, backward};

    tn_value input_weights =
        share_of(b, l, tn_input(b, op, INPUT_WEIGHTS), which, (tn_shape){2, {width, l->x->dims[2]}},
                 "W must be [directions, gates·hidden_size, input size]");
    d.projected = tn_matmul(b, l->x, tn_swap_axes(b, input_weights, 0, 1));
    d.weights = share_of(b, l, tn_input(b, op, RECURRENT_WEIGHTS), which, (tn_shape){2, {width, l->hidden}},
                         "R must be [directions, gates·hidden_size, hidden_size]");
    d.peepholes = share_of(b, l, tn_optional_input(op, PEEPHOLES), which,
                           (tn_shape){1, {tn_size_times(sizes, l->hidden, 3)}},
                           "P must be [directions, 3·hidden_size]");
    tn_value biases =
        share_of(b, l, tn_optional_input(op, BIASES), which, (tn_shape){1, {tn_size_times(sizes, width, 2)}},
                 "B must be [directions, 2·gates·hidden_size]");
    if (biases) {
        d.projected = tn_binary(b, TN_ADD, d.projected, tn_slice(b, biases, 0, sizes->zero, 1, width));
        d.recurrent_bias = tn_slice(b, biases, 0, width, 1, width);
    }
    return d;
}

static tn_value initial_state(tn_builder *b, const layer *l, int which, int state)
{
    tn_shape shape = {2, {l->batch, l->hidden}};
    tn_value given = tn_optional_input(l->op, INITIAL_STATES + state);
    if (!given)
        return tn_broadcast_to(b, tn_real(b, l->x->dtype, 0), &shape);
    if (l->batch_first)
        given = tn_swap_axes(b, tn_checked_rank(b, given, 3, 3, "an initial state"), 0, 1);
    return share_of(b, l, given, which, shape,
                    "an initial state must have hidden_size values for each direction and sample");
}

/* Writes the outputs of all steps [steps, batch, hidden], then the last states [batch, hidden]. */
static void run_direction(tn_builder *b, const layer *l, int which, bool backward, tn_value *outputs)
{
    int state_count = l->cell->state_count;
    direction d = read_direction(b, l, which, backward);
    tn_value states[MAX_STATES], results[MAX_STATES + 1];
    for (int i = 0; i < state_count; i++)
        states[i] = initial_state(b, l, which, i);
    tn_loop(b, l->steps, states, state_count, 1, build_step, &d, results);
    outputs[0] = backward ? tn_reverse(b, results[state_count], 0) : results[state_count];

    /* A sample of length 0 ends in zeros, as in ONNX Runtime. The standard does not say. */
    tn_value started = l->lengths ? tn_binary(b, TN_LESS, tn_integer(b, TN_I64, 0), l->lengths) : NULL;
    for (int i = 0; i < state_count; i++)
        outputs[1 + i] = started ? tn_keep_where(b, started, results[i], 0) : results[i];
}

/* ---- The layer ---- */

/* The next unused value of `list`, which may be absent or run out. */
static double next_parameter(const tn_onnx_attribute *list, int *used, double otherwise)
{
    return list && *used < list->count ? list->floats[(*used)++] : otherwise;
}

/* Alphas and betas go, in order, to the functions that take one. */
static void read_activations(tn_builder *b, layer *l)
{
    const tn_onnx_attribute *names = tn_attribute(b, l->op, "activations", TN_ATTRIBUTE_STRINGS);
    const tn_onnx_attribute *alphas = tn_attribute(b, l->op, "activation_alpha", TN_ATTRIBUTE_FLOATS);
    const tn_onnx_attribute *betas = tn_attribute(b, l->op, "activation_beta", TN_ATTRIBUTE_FLOATS);
    int each = l->cell->activation_count, count = each * l->direction_count, alphas_used = 0, betas_used = 0;

    /* RNN's own default lists two functions, even for one direction. */
    if (names && !(l->cell == &cells[RNN] && names->count == 2))
        tn_check_count(b, names->count, count, "activations");
    for (int i = 0; i < count; i++) {
        const char *name = names ? names->strings[i] : l->cell->activations[i % each];
        const tn_activation *f = tn_find_activation(name);
        if (!f)
            tn_fail(
                b, TENON_INVALID_MODEL,
                "the activation \"%s\" is unknown; use one of the standard's, such as Tanh, Sigmoid or Relu",
                name);
        l->activations[i].function = f;
        if (f->alpha.attribute)
            l->activations[i].alpha = next_parameter(alphas, &alphas_used, f->alpha.otherwise);
        if (f->beta.attribute)
            l->activations[i].beta = next_parameter(betas, &betas_used, f->beta.otherwise);
    }
}

static layer read_layer(tn_builder *b, const tn_operation *op, int direction_count)
{
    layer l = {.op = op, .cell = &cells[op->variant], .direction_count = direction_count};
    l.batch_first = tn_checked_range(b, tn_attribute_int(b, op, "layout", 0), 0, 1, "layout");
    l.x = tn_widen(b, tn_checked_rank(b, tn_typed_input(b, op, INPUT, TN_ON_FLOATS), 3, 3, "X"));
    if (l.batch_first)
        l.x = tn_swap_axes(b, l.x, 0, 1);
    l.steps = l.x->dims[0];
    l.batch = l.x->dims[1];

    const tn_onnx_attribute *stated = tn_attribute(b, op, "hidden_size", TN_ATTRIBUTE_INT);
    l.hidden =
        stated ? tn_size_constant(b->sizes, tn_checked_range(b, stated->ints[0], 1, INT32_MAX, "hidden_size"))
               : tn_checked_rank(b, tn_input(b, op, RECURRENT_WEIGHTS), 3, 3, "R")->dims[2];
    if (tn_optional_input(op, LENGTHS)) {
        tn_value lengths =
            tn_checked_shape(b, tn_typed_input(b, op, LENGTHS, TN_ON_INTEGERS), (tn_shape){1, {l.batch}},
                             "sequence_lens must be a vector with a length for each sample");
        tn_require_elements_up_to(b, lengths, l.steps, "sequence_lens must be from 0 to the number of steps");
        l.lengths = tn_unsqueeze(b, tn_cast(b, lengths, TN_I64), TN_AXIS(1));
    }
    read_activations(b, &l);
    return l;
}

static void lower_recurrent(tn_builder *b, const tn_operation *op)
{
    enum { FORWARD, REVERSE, BIDIRECTIONAL };
    int order = tn_attribute_choice(b, op, "direction",
                                    (const char *[]){"forward", "reverse", "bidirectional", NULL});
    layer l = read_layer(b, op, order == BIDIRECTIONAL ? 2 : 1);
    tn_value outputs[2][1 + MAX_STATES];
    for (int which = 0; which < l.direction_count; which++)
        run_direction(b, &l, which, order == REVERSE || which == 1, outputs[which]);

    /* The directions are stacked just before the batch axis, which `layout` then moves to the front. */
    for (int i = 0; i <= l.cell->state_count; i++) {
        int axis = outputs[0][i]->rank - 2;
        tn_value pieces[2];
        for (int which = 0; which < l.direction_count; which++)
            pieces[which] = tn_unsqueeze(b, outputs[which][i], TN_AXIS(axis));
        tn_value y = tn_concat(b, pieces, l.direction_count, axis);
        if (l.batch_first)
            y = tn_move_axis(b, y, axis + 1, 0);
        tn_set_output(op, i, tn_cast(b, y, tn_input(b, op, INPUT)->dtype));
    }
}

const tn_onnx_op tn_recurrent_ops[] = {
    {"GRU", 1, {3, 6}, lower_recurrent, GRU},
    {"LSTM", 1, {3, 8}, lower_recurrent, LSTM},
    {"RNN", 1, {3, 6}, lower_recurrent, RNN},
    {0},
};
