/* Writing a chain. Instructions are taken in order, and the latest value stays in the registers. It is put
 * into a temporary only if another value must take its place while it is still needed. Constants and 32-bit
 * loads are never computed: links read them where they lie. */
#include <math.h>

#include "device/cpu/chain.h"

#define NONE (-1)
#define SIGN_BIT 0x80000000u

typedef struct writer {
    tn_arena *arena;
    const tn_block_routines *routines;
    const tn_instruction *instructions;
    tn_chain *chain;
    bool failed;
    int at;   /* the instruction being written */
    int held; /* the one whose value is in the registers */
    int last_uses[TN_MAX_INSTRUCTIONS];
    bool is_only_stored[TN_MAX_INSTRUCTIONS];
    tn_link homes[TN_MAX_INSTRUCTIONS];       /* where each value can be read, if it can */
    int busy_until[TN_MAX_CHAIN_TEMPORARIES]; /* the instruction after the last that reads each */
} writer;

static void add(writer *w, tn_link_kind kind, tn_link operand)
{
    operand.kind = kind;
    TN_PUSH(w->arena, &w->chain->links, operand);
}

static tn_link constant_of(uint32_t bits)
{
    return (tn_link){.source = TN_FROM_CONSTANT, .element_size = sizeof bits, .bits = bits};
}

static tn_link new_temporary(writer *w, int last_use)
{
    int index = 0;
    while (index < TN_MAX_CHAIN_TEMPORARIES - 1 && w->busy_until[index] > w->at)
        index++;
    w->failed |= w->busy_until[index] > w->at;
    w->busy_until[index] = last_use + 1;
    return (tn_link){.source = TN_FROM_TEMPORARY, .element_size = sizeof(float), .index = index};
}

/* Gives the value in the registers a home, if an instruction from `reader` on reads it. */
static void put_aside(writer *w, int reader)
{
    if (w->held == NONE || w->homes[w->held].source != TN_FROM_NOWHERE || w->last_uses[w->held] < reader)
        return;
    w->homes[w->held] = new_temporary(w, w->last_uses[w->held]);
    add(w, TN_LINK_STORE, w->homes[w->held]);
}

static void hold(writer *w, int i)
{
    if (w->held == i)
        return;
    put_aside(w, w->at);
    add(w, TN_LINK_LOAD, w->homes[i]);
    w->held = i;
}

/* Holds `i`, in order to change it. */
static void start_from(writer *w, int i)
{
    hold(w, i);
    put_aside(w, w->at + 1);
}

/* ---- Types ---- */

static bool is_byte(tn_dtype dtype)
{
    return dtype == TN_I8 || dtype == TN_U8;
}

static bool is_held_as_float(tn_dtype dtype)
{
    return tn_compute_dtype(dtype) == TN_F32;
}

static bool is_held_as_integer(tn_dtype dtype)
{
    return dtype == TN_I32 || is_byte(dtype);
}

static tn_link_kind load_of(tn_dtype dtype)
{
    switch (dtype) {
    case TN_F16: return TN_LINK_LOAD_F16;
    case TN_BF16: return TN_LINK_LOAD_BF16;
    case TN_I8: return TN_LINK_LOAD_I8;
    case TN_U8: return TN_LINK_LOAD_U8;
    default: return TN_LINK_LOAD;
    }
}

static tn_link_kind store_of(tn_dtype dtype)
{
    return dtype == TN_F16    ? TN_LINK_STORE_F16
           : dtype == TN_BF16 ? TN_LINK_STORE_BF16
           : is_byte(dtype)   ? TN_LINK_STORE_BYTE
                              : TN_LINK_STORE;
}

/* Rounding and wrapping are a trip through memory, which a value that is only stored will make anyway. */
static void narrow(writer *w, tn_dtype dtype)
{
    if (w->is_only_stored[w->at])
        return;
    tn_link temporary = new_temporary(w, w->at);
    add(w, store_of(dtype), temporary);
    add(w, load_of(dtype), temporary);
}

/* ---- Functions. Each returns whether a chain can compute it. ---- */

static bool write_cast(writer *w, tn_dtype from, tn_dtype to)
{
    if (is_held_as_integer(from) && to == TN_F32) {
        add(w, TN_LINK_TO_FLOAT, (tn_link){0});
    } else if (is_held_as_float(from) && is_byte(to)) {
        add(w, TN_LINK_TO_BYTE, (tn_link){0});
        narrow(w, to);
    } else if (is_held_as_float(from) && tn_is_half(to)) {
        narrow(w, to);
    } else {
        return (is_held_as_float(from) && to == TN_F32) || (is_held_as_integer(from) && to == TN_I32);
    }
    return true;
}

static bool write_unary(writer *w, const tn_instruction *in)
{
    tn_dtype from = w->instructions[in->operands[0]].dtype;
    tn_block_function *function = w->routines->functions[TN_F32][in->function];
    start_from(w, in->operands[0]);
    if (in->function == TN_CAST)
        return write_cast(w, from, in->dtype);
    switch (in->function) {
    case TN_NEG: add(w, TN_LINK_XOR, constant_of(SIGN_BIT)); break;
    case TN_ABS: add(w, TN_LINK_AND, constant_of(~SIGN_BIT)); break;
    case TN_ROUND: add(w, TN_LINK_ROUND, (tn_link){0}); break;
    default: add(w, TN_LINK_FUNCTION, (tn_link){.function = function}); break;
    }
    return function && is_held_as_float(from) && is_held_as_float(in->dtype);
}

static bool is_plain_bound(const tn_instruction *in)
{
    return in->kind == TN_DO_CONSTANT && !isnan(in->constant.real) && (float)in->constant.real != 0;
}

static bool write_binary(writer *w, const tn_instruction *in)
{
    static const tn_link_kind kinds[TN_FUNCTION_COUNT][2] = {
        [TN_ADD] = {TN_LINK_ADD, TN_LINK_ADD},
        [TN_MUL] = {TN_LINK_MUL, TN_LINK_MUL},
        [TN_SUB] = {TN_LINK_SUB, TN_LINK_SUB_FROM},
        [TN_DIV] = {TN_LINK_DIV, TN_LINK_DIV_INTO},
        [TN_LESS] = {TN_LINK_LESS, TN_LINK_GREATER},
        [TN_LESS_EQUAL] = {TN_LINK_LESS_EQUAL, TN_LINK_GREATER_EQUAL},
        [TN_MIN] = {TN_LINK_MIN, TN_LINK_MIN},
        [TN_MAX] = {TN_LINK_MAX, TN_LINK_MAX}};
    /* Which of two zeros a min or a max gives depends on their order. */
    bool keeps_order = in->function == TN_MIN || in->function == TN_MAX;
    bool swapped = w->held == in->operands[1] && !keeps_order;
    int first = in->operands[swapped], second = in->operands[!swapped];
    tn_dtype dtype = w->instructions[first].dtype;
    tn_link_kind kind = kinds[in->function][swapped];
    if (dtype == TN_I32 && in->function == TN_ADD)
        kind = TN_LINK_ADD_INTEGERS;
    else if (!is_held_as_float(dtype) || kind == TN_LINK_LOAD)
        return false;
    if (keeps_order && is_plain_bound(&w->instructions[second]))
        kind = in->function == TN_MIN ? TN_LINK_AT_MOST : TN_LINK_AT_LEAST;
    if (first == second)
        put_aside(w, w->at);
    start_from(w, first);
    add(w, kind, w->homes[second]);
    return true;
}

/* otherwise ^ ((then ^ otherwise) & condition) */
static bool write_select(writer *w, const tn_instruction *in)
{
    put_aside(w, w->at);
    hold(w, in->operands[1]);
    add(w, TN_LINK_XOR, w->homes[in->operands[2]]);
    add(w, TN_LINK_AND, w->homes[in->operands[0]]);
    add(w, TN_LINK_XOR, w->homes[in->operands[2]]);
    return true;
}

/* ---- Instructions ---- */

static uint32_t bits_of(const tn_instruction *in)
{
    if (!is_held_as_float(in->dtype))
        return in->dtype == TN_BOOL ? -(uint32_t)(in->constant.integer != 0) : (uint32_t)in->constant.integer;
    uint32_t bits;
    memcpy(&bits, &(float){(float)in->constant.real}, sizeof bits);
    return bits;
}

static tn_link access_of(const tn_instruction *in)
{
    return (tn_link){
        .source = TN_FROM_ACCESS, .element_size = (int)tenon_dtype_size(in->dtype), .index = in->access};
}

static bool write_load(writer *w, const tn_instruction *in)
{
    /* A script copies 16-bit floats without widening them, which keeps every NaN's bits. */
    if (in->operand_count || in->dtype == TN_BOOL || (tn_is_half(in->dtype) && w->is_only_stored[w->at]))
        return false;
    /* One store may overwrite what a later one copies. */
    bool is_copied = w->instructions[w->last_uses[w->at]].kind == TN_DO_STORE;
    if (load_of(in->dtype) == TN_LINK_LOAD && !is_copied) {
        w->homes[w->at] = access_of(in);
        return true;
    }
    put_aside(w, w->at);
    add(w, load_of(in->dtype), access_of(in));
    w->held = w->at;
    return true;
}

static bool write_instruction(writer *w, const tn_instruction *in)
{
    if (!is_held_as_float(in->dtype) && !is_held_as_integer(in->dtype) && in->dtype != TN_BOOL)
        return false;
    switch (in->kind) {
    case TN_DO_CONSTANT: w->homes[w->at] = constant_of(bits_of(in)); return true;
    case TN_DO_RESULT:
        w->homes[w->at] = (tn_link){.source = TN_FROM_RESULT, .element_size = sizeof(float)};
        return true;
    case TN_DO_LOAD: return write_load(w, in);
    case TN_DO_STORE:
        hold(w, in->operands[0]);
        add(w, store_of(in->dtype), access_of(in));
        return in->dtype != TN_BOOL;
    case TN_DO_FUNCTION: {
        bool is_written = in->operand_count == 1   ? write_unary(w, in)
                          : in->operand_count == 2 ? write_binary(w, in)
                                                   : write_select(w, in);
        w->held = w->at;
        return is_written;
    }
    default: return false;
    }
}

const tn_chain *tn_write_chain(tn_arena *arena, const tn_block_routines *routines, const tn_kernel *kernel)
{
    int count = kernel->instruction_count;
    if (kernel->reduced_count || !kernel->loop_count || kernel->instructions[count - 1].kind != TN_DO_STORE)
        return NULL;
    writer w = {arena, routines, kernel->instructions, TN_NEW(arena, tn_chain, 1), .held = NONE};
    w.chain->kernel = kernel;
    for (int i = 0; i < count; i++) {
        const tn_instruction *in = &kernel->instructions[i];
        w.is_only_stored[i] = true;
        for (int k = 0; k < in->operand_count; k++) {
            w.last_uses[in->operands[k]] = i;
            w.is_only_stored[in->operands[k]] &= in->kind == TN_DO_STORE;
        }
    }
    for (; w.at < count && !w.failed; w.at++) {
        if (!write_instruction(&w, &kernel->instructions[w.at]))
            return NULL;
    }
    return w.failed || w.chain->links.count > TN_MAX_LINKS ? NULL : w.chain;
}
