/* Writing a script: start from what each stage must produce, and add the calls that it needs.
 *
 * An instruction's value has up to three forms, each made when first asked for: as it is in memory, as it
 * is held, and spread over a block. So a copy of float16 never widens it, and going from the held form to
 * the one in memory and back is all that rounding and wrapping are. */
#include "device/cpu/script.h"

#include "base/integer.h"

/* How often an instruction is computed. */
typedef enum level { ONCE, PER_ROW, PER_ELEMENT } level;

typedef struct forms {
    int stored, held, spread, totals;
} forms;

typedef struct writer {
    tn_arena *arena;
    const tn_block_routines *routines;
    tn_script *script;
    const tn_instruction *instructions;
    tn_stage *stage;
    level levels[TN_MAX_INSTRUCTIONS];
    forms values[TN_MAX_INSTRUCTIONS];
    int parked; /* the instruction whose value waits in the result's memory, or -1 */
} writer;

static void compute(writer *w, int i);
static int held(writer *w, int i);

static bool is_block(const writer *w, int i)
{
    return w->levels[i] == PER_ELEMENT ||
           (w->levels[i] == PER_ROW && w->script->sweep == TN_SWEEP_ACROSS_ROWS);
}

static tn_calls *calls_of(writer *w, int i)
{
    return w->levels[i] == ONCE      ? &w->script->uniform
           : w->levels[i] == PER_ROW ? &w->stage->row
                                     : &w->stage->elements;
}

/* Adds a call on behalf of instruction `i`, and returns the value that it gives, which is of `dtype`. */
static int add(writer *w, int i, tn_dtype dtype, tn_call call)
{
    call.instruction = &w->instructions[i];
    call.element_size = (int)tenon_dtype_size(dtype);
    call.is_block = call.kind == TN_CALL_SPREAD || is_block(w, i);
    call.out = call.kind == TN_CALL_WRITE ? TN_NO_VALUE : w->script->value_count++;
    TN_PUSH(w->arena, calls_of(w, i), call);
    return call.out;
}

static int add_function(writer *w, int i, tn_dtype dtype, tn_block_function *function, int x, int y, int z)
{
    return add(w, i, dtype,
               (tn_call){TN_CALL_FUNCTION, .operands = {x, y, z}, .place = -1, .function = function});
}

static int add_cast(writer *w, int i, tn_dtype from, tn_dtype to, int x)
{
    return from == to ? x : add_function(w, i, to, w->routines->casts[from][to], x, TN_NO_VALUE, TN_NO_VALUE);
}

static int place_of(writer *w, const tn_instruction *in)
{
    tn_script *script = w->script;
    for (int p = 0; p < script->places.count; p++) {
        if (script->places.items[p].instruction == in)
            return p;
    }
    const tn_position *position = !in || in->kind == TN_DO_INDEX ? NULL
                                  : in->kind == TN_DO_POSITION
                                      ? in->position
                                      : &script->kernel->accesses[in->access].position;
    TN_PUSH(w->arena, &script->places, (tn_place){in, position});
    return script->places.count - 1;
}

static const tn_instruction *last_instruction(const writer *w)
{
    return &w->instructions[w->script->kernel->instruction_count - 1];
}

/* ---- The forms of a value ---- */

static int as_block(writer *w, int i)
{
    int value = held(w, i);
    if (is_block(w, i))
        return value;
    if (!w->values[i].spread)
        w->values[i].spread = add(w, i, tn_held_dtype(w->instructions[i].dtype),
                                  (tn_call){TN_CALL_SPREAD, .operands = {value}});
    return w->values[i].spread;
}

/* Operand `k` of instruction `i`, held, and as wide as `i` is. */
static int operand(writer *w, int i, int k)
{
    int from = w->instructions[i].operands[k];
    return k >= w->instructions[i].operand_count ? TN_NO_VALUE
           : is_block(w, i)                      ? as_block(w, from)
                                                 : held(w, from);
}

/* Gives `i` a value that may still need rounding or wrapping. */
static void narrow(writer *w, int i, int value)
{
    tn_dtype dtype = w->instructions[i].dtype, wide = tn_held_dtype(dtype);
    *(wide == dtype ? &w->values[i].held : &w->values[i].stored) = add_cast(w, i, wide, dtype, value);
}

static void compute_by_scalars(writer *w, int i, tn_dtype operand_dtype)
{
    tn_call call = {TN_CALL_SCALARS, .operand_dtype = operand_dtype};
    for (int k = 0; k < 3; k++)
        call.operands[k] = operand(w, i, k);
    w->values[i].held = add(w, i, tn_held_dtype(w->instructions[i].dtype), call);
}

static void compute_cast(writer *w, int i)
{
    tn_dtype from = w->instructions[w->instructions[i].operands[0]].dtype, to = w->instructions[i].dtype;
    tn_dtype held_from = tn_held_dtype(from), held_to = tn_held_dtype(to);
    bool would_round_twice = tn_is_half(to) && from != TN_F32 && !tn_cast_is_exact(from, TN_F32);
    if (would_round_twice || (held_from != held_to && !w->routines->casts[held_from][held_to])) {
        compute_by_scalars(w, i, from);
        return;
    }
    int source = w->instructions[i].operands[0];
    compute(w, source);
    bool is_as_wide = is_block(w, source) == is_block(w, i);
    if (to == TN_F32 && tn_is_integer(from) && w->routines->casts[from][to] && w->values[source].stored &&
        is_as_wide) {
        w->values[i].held = add_cast(w, i, from, to, w->values[source].stored);
        return;
    }
    if (held_from == TN_F32 && to != held_to && tn_is_integer(to) && w->routines->casts[TN_F32][to]) {
        w->values[i].stored = add_cast(w, i, TN_F32, to, operand(w, i, 0));
        return;
    }
    int value = add_cast(w, i, held_from, held_to, operand(w, i, 0));
    if (from != to && tn_cast_is_exact(from, to))
        w->values[i].held = value;
    else
        narrow(w, i, value);
}

/* The operand's form in memory is the result's too. */
static void compute_reinterpretation(writer *w, int i)
{
    int from = w->instructions[i].operands[0];
    tn_dtype dtype = w->instructions[from].dtype;
    compute(w, from);
    w->values[i].stored = w->values[from].stored && is_block(w, from) == is_block(w, i)
                              ? w->values[from].stored
                              : add_cast(w, i, tn_held_dtype(dtype), dtype, operand(w, i, 0));
}

/* The call for a function whose one operand is the same for the whole block, or TN_NO_VALUE. */
static int compute_with_scalar(writer *w, int i)
{
    const tn_instruction *in = &w->instructions[i];
    tn_block_function *function = w->routines->with_scalar[tn_held_dtype(in->dtype)][in->function];
    int x = in->operands[0], y = in->operands[1];
    if (!function || !is_block(w, i))
        return TN_NO_VALUE;
    if (is_block(w, y) && (in->function == TN_ADD || in->function == TN_MUL)) {
        x = in->operands[1];
        y = in->operands[0];
    }
    if (is_block(w, y))
        return TN_NO_VALUE;
    int block = as_block(w, x);
    return add_function(w, i, tn_held_dtype(in->dtype), function, block, held(w, y), TN_NO_VALUE);
}

static void compute_function(writer *w, int i)
{
    const tn_instruction *in = &w->instructions[i];
    tn_dtype operand_dtype = w->instructions[in->operands[in->operand_count - 1]].dtype;
    tn_block_function *function = w->routines->functions[tn_held_dtype(operand_dtype)][in->function];
    /* A narrow integer is held with copies of its sign, which a shift must not bring in. */
    bool is_sign_extended = tn_is_signed_integer(operand_dtype) && operand_dtype != TN_I64;
    if (!function || (in->function == TN_SHIFT_RIGHT && is_sign_extended)) {
        compute_by_scalars(w, i, operand_dtype);
        return;
    }
    int value = compute_with_scalar(w, i);
    if (!value) {
        int x = operand(w, i, 0), y = operand(w, i, 1), z = operand(w, i, 2);
        value = add_function(w, i, tn_held_dtype(in->dtype), function, x, y, z);
    }
    bool only_chooses = in->function == TN_MIN || in->function == TN_MAX || in->function == TN_SELECT;
    if (tn_is_integer(in->dtype) && !only_chooses)
        narrow(w, i, value);
    else
        w->values[i].held = value;
}

static int compute_load(writer *w, int i)
{
    const tn_instruction *in = &w->instructions[i];
    int place = place_of(w, in), displacement = in->operand_count ? held(w, in->operands[0]) : TN_NO_VALUE;
    if (!displacement && w->levels[i] == PER_ELEMENT && w->script->streamed_place < 0)
        w->script->streamed_place = place;
    if (!displacement || !is_block(w, in->operands[0]))
        return add(w, i, in->dtype, (tn_call){TN_CALL_READ, .operands = {displacement}, .place = place});
    int offsets = add(w, i, TN_I64, (tn_call){TN_CALL_OFFSETS, .place = place});
    offsets = add_function(w, i, TN_I64, w->routines->functions[TN_I64][TN_ADD], offsets, displacement,
                           TN_NO_VALUE);
    return add(w, i, in->dtype, (tn_call){TN_CALL_PICK, .operands = {offsets}, .place = place});
}

static void finish_reduction(writer *w, int i)
{
    tn_dtype dtype = w->instructions[i].dtype;
    int value = add_cast(w, i, tn_total_dtype(dtype), tn_held_dtype(dtype), w->values[i].totals);
    if (tn_is_integer(dtype))
        narrow(w, i, value);
    else
        w->values[i].held = value;
}

/* Gives instruction `i` its held or its stored form, whichever comes naturally. */
static void compute(writer *w, int i)
{
    const tn_instruction *in = &w->instructions[i];
    forms *own = &w->values[i];
    if (own->held || own->stored)
        return;
    if (i == w->parked) {
        int place = place_of(w, last_instruction(w));
        own->held = add(w, i, tn_held_dtype(in->dtype), (tn_call){TN_CALL_READ, .place = place});
        return;
    }
    switch (in->kind) {
    case TN_DO_CONSTANT: own->held = add(w, i, tn_held_dtype(in->dtype), (tn_call){TN_CALL_CONSTANT}); break;
    case TN_DO_POSITION:
        own->held = add(w, i, TN_I64, (tn_call){TN_CALL_OFFSETS, .place = place_of(w, in)});
        break;
    case TN_DO_RESULT:
        *(in->dtype == TN_I32 ? &own->stored : &own->held) = add(w, i, TN_F32, (tn_call){TN_CALL_RESULT});
        break;
    case TN_DO_LOAD: own->stored = compute_load(w, i); break;
    case TN_DO_REDUCE: finish_reduction(w, i); break;
    case TN_DO_FUNCTION:
        if (in->function == TN_CAST)
            compute_cast(w, i);
        else if (in->function == TN_REINTERPRET)
            compute_reinterpretation(w, i);
        else
            compute_function(w, i);
        break;
    default: {
        int indices = operand(w, i, 0);
        own->held =
            add(w, i, TN_I64, (tn_call){TN_CALL_CHECK, .operands = {indices}, .place = place_of(w, in)});
    }
    }
}

static int held(writer *w, int i)
{
    tn_dtype dtype = w->instructions[i].dtype;
    forms *own = &w->values[i];
    compute(w, i);
    if (!own->held && dtype == TN_BOOL) /* the caller's true may be any byte but 0 */
        own->held = add_function(w, i, dtype, w->routines->casts[dtype][dtype], own->stored, TN_NO_VALUE,
                                 TN_NO_VALUE);
    else if (!own->held)
        own->held = add_cast(w, i, dtype, tn_held_dtype(dtype), own->stored);
    return own->held;
}

/* ---- What the stages produce ---- */

/* Writes instruction `from` to a place, as often as instruction `i` is computed. */
static void add_write(writer *w, int i, int from, int place)
{
    tn_dtype dtype = w->instructions[from].dtype;
    compute(w, from);
    int value = w->values[from].stored;
    if (!value || dtype == TN_BOOL || is_block(w, from) != is_block(w, i))
        value =
            add_cast(w, i, tn_held_dtype(dtype), dtype, is_block(w, i) ? as_block(w, from) : held(w, from));
    tn_calls *calls = calls_of(w, i);
    tn_call *last = calls->count ? &calls->items[calls->count - 1] : NULL;
    if (last && last->kind == TN_CALL_FUNCTION && last->out == value && w->levels[i] == PER_ELEMENT)
        last->place = place;
    add(w, i, dtype, (tn_call){TN_CALL_WRITE, .operands = {value}, .place = place});
}

static bool is_function(const writer *w, int i, tn_function function)
{
    return w->instructions[i].kind == TN_DO_FUNCTION && w->instructions[i].function == function;
}

/* The sum of exp(x - max(x)), as in softmax and the loss, is one call. False if `i` is no such sum. */
static bool add_sum_of_exponentials(writer *w, int i)
{
    const tn_instruction *in = &w->instructions[i];
    int power = in->operands[0], difference = w->instructions[power].operands[0];
    if (in->function != TN_ADD || tn_held_dtype(in->dtype) != TN_F32 || is_block(w, i) ||
        !is_function(w, power, TN_EXP) || w->values[power].held || power == w->parked ||
        !is_function(w, difference, TN_SUB))
        return false;
    const int *operands = w->instructions[difference].operands;
    const tn_instruction *shift = &w->instructions[operands[1]];
    if (!is_block(w, operands[0]) || shift->kind != TN_DO_REDUCE || shift->function != TN_MAX ||
        shift->operands[0] != operands[0])
        return false;
    int x = held(w, operands[0]), y = held(w, operands[1]);
    w->values[i].totals = add(w, i, TN_I64, (tn_call){TN_CALL_START});
    w->values[power].held = add(
        w, power, TN_F32, (tn_call){TN_CALL_SUM_EXP, .operands = {x, y, w->values[i].totals}, .place = -1});
    return true;
}

/* Whether instruction `i` needs each element of instruction `source`. */
static bool reads_elements(const writer *w, int i, int source)
{
    bool needed[TN_MAX_INSTRUCTIONS] = {false};
    needed[i] = true;
    for (; i > source; i--) {
        for (int k = 0; needed[i] && w->levels[i] == PER_ELEMENT && k < w->instructions[i].operand_count; k++)
            needed[w->instructions[i].operands[k]] = true;
    }
    return needed[source];
}

/* Leaves an exponential that this stage has computed where the last stage will store its result. */
static void park(writer *w)
{
    const tn_instruction *store = last_instruction(w);
    tn_calls *calls = &w->stage->elements;
    for (int c = 0; c < calls->count && w->parked < 0; c++) {
        tn_call *call = &calls->items[c];
        int i = (int)(call->instruction - w->instructions);
        if (call->out != w->values[i].held || !is_function(w, i, TN_EXP) ||
            (size_t)call->element_size != tenon_dtype_size(store->dtype) ||
            !reads_elements(w, (int)(store - w->instructions), i))
            continue;
        w->parked = i;
        call->place = place_of(w, store);
        add(w, i, store->dtype, (tn_call){TN_CALL_WRITE, .operands = {call->out}, .place = call->place});
    }
}

static void add_reduction(writer *w, int i)
{
    if (add_sum_of_exponentials(w, i))
        return;
    const tn_instruction *in = &w->instructions[i];
    bool across = w->script->sweep == TN_SWEEP_ACROSS_ROWS;
    int terms = as_block(w, in->operands[0]);
    w->values[i].totals = add(w, i, TN_I64, (tn_call){TN_CALL_START});
    tn_block_reduction *reduction =
        (across ? w->routines->accumulations : w->routines->folds)[tn_held_dtype(in->dtype)][in->function];
    TN_PUSH(w->arena, &w->stage->elements,
            (tn_call){TN_CALL_REDUCE, true, .operands = {terms, w->values[i].totals}, .reduction = reduction,
                      .instruction = in});
}

static void write_stage(writer *w, int phase)
{
    int count = w->script->kernel->instruction_count;
    w->stage = &w->script->stages[phase];
    for (int i = 0; i < count; i++) {
        const tn_instruction *in = &w->instructions[i];
        if (w->levels[i] == PER_ELEMENT && w->script->sweep != TN_SWEEP_WHOLE_ROWS)
            w->values[i] = (forms){0};
        if (in->kind == TN_DO_REDUCE && in->phase == phase + 1)
            add_reduction(w, i);
        else if (in->kind == TN_DO_STORE && in->phase == phase)
            add_write(w, i, in->operands[0], place_of(w, in));
    }
    if (w->script->sweep == TN_SWEEP_ALONG_ROWS && phase < last_instruction(w)->phase)
        park(w);
    if (last_instruction(w)->kind != TN_DO_STORE) {
        /* The value is wanted at every point, even if it does not change. */
        int value = as_block(w, count - 1);
        TN_PUSH(
            w->arena, &w->stage->elements,
            (tn_call){TN_CALL_WRITE, true, sizeof(float), .operands = {value}, .place = place_of(w, NULL)});
    }
    for (int c = 0; c < w->stage->elements.count; c++)
        w->stage->computing_calls += tn_computes(&w->stage->elements.items[c]);
    w->script->cost += w->stage->elements.count;
}

static void find_levels(writer *w)
{
    const tn_kernel *kernel = w->script->kernel;
    int outer_count = kernel->loop_count - w->script->row_loop_count;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *in = &w->instructions[i];
        bool stores = in->kind == TN_DO_STORE;
        level own = in->loops >> outer_count || in->kind == TN_DO_RESULT || (stores && !kernel->reduced_count)
                        ? PER_ELEMENT
                    : in->loops || in->phase || stores ? PER_ROW
                                                       : ONCE;
        for (int k = 0; k < in->operand_count && in->kind != TN_DO_REDUCE; k++)
            own = w->levels[in->operands[k]] > own ? w->levels[in->operands[k]] : own;
        w->levels[i] = own;
        w->script->stage_count = (int)tn_max(w->script->stage_count, in->phase + 1);
    }
}

/* ---- Slots ---- */

static void give_own_slots(tn_script *script, const tn_calls *calls)
{
    for (int c = 0; c < calls->count; c++) {
        if (calls->items[c].is_block && calls->items[c].out)
            calls->items[c].slot = script->slot_count++;
    }
}

/* Elements' values share slots, so that few are in use and all stay in cache. Going backwards, a value
 * takes a slot at its last use and frees it where it is made. */
static void assign_slots(tn_arena *arena, tn_script *script)
{
    int *slots = TN_NEW(arena, int, script->value_count),
        *free_slots = TN_NEW(arena, int, script->value_count);
    bool *unplaced = TN_NEW(arena, bool, script->value_count);
    int free_count = 0;
    give_own_slots(script, &script->uniform);
    for (const tn_stage *stage = script->stages; stage < script->stages + script->stage_count; stage++) {
        give_own_slots(script, &stage->row);
        for (int c = 0; c < stage->elements.count; c++)
            unplaced[stage->elements.items[c].out] = stage->elements.items[c].out != TN_NO_VALUE;
    }
    for (int s = script->stage_count - 1; s >= 0; s--) {
        for (int c = script->stages[s].elements.count - 1; c >= 0; c--) {
            tn_call *call = &script->stages[s].elements.items[c];
            int used[] = {call->operands[0], call->operands[1], call->operands[2], call->out};
            for (int k = 0; k < TN_COUNT_OF(used); k++) {
                if (unplaced[used[k]])
                    slots[used[k]] = free_count ? free_slots[--free_count] : script->slot_count++;
                unplaced[used[k]] = false;
            }
            if (call->out)
                free_slots[free_count++] = call->slot = slots[call->out];
        }
    }
}

tn_script *tn_write_script(tn_arena *arena, const tn_block_routines *routines, const tn_kernel *kernel,
                           tn_sweep sweep, int row_loop_count)
{
    tn_script *script = TN_NEW(arena, tn_script, 1);
    *script =
        (tn_script){kernel, sweep, row_loop_count, .streamed_place = -1, .value_count = TN_NO_VALUE + 1};
    writer w = {arena, routines, script, kernel->instructions, .parked = -1};
    find_levels(&w);
    script->stages = TN_NEW(arena, tn_stage, script->stage_count);
    for (int phase = 0; phase < script->stage_count; phase++)
        write_stage(&w, phase);
    assign_slots(arena, script);
    return script;
}
