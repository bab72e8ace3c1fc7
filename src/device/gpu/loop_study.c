#include "device/gpu/loop_study.h"

#include "base/integer.h"
#include "device/gpu/printer.h"

#define MAX_LANES 8

/* A block of 1024 threads has 64 registers for each. Half may hold the row, and 32 elements a thread keep
 * enough loads in flight to reach the memory's limit. */
#define REGISTERS_FOR_PACKS 32
#define MAX_THREAD_ELEMENTS 32
#define MAX_THREAD_SCALARS 4

/* A thread that reads single elements once, as down a column, needs at least this many bytes in flight. */
#define SCALAR_BYTES_IN_FLIGHT 24
#define MAX_STREAMED_SCALARS 16

/* In machine instructions, roughly. Longer code is slow to compile, and no longer waits for memory. */
#define MAX_PACK_COST 600
#define MAX_UNROLLED_COST 2000

/* ---- Passes ---- */

static bool is_function(const tn_instruction *instruction, tn_instruction_kind kind, tn_function function)
{
    return instruction->kind == kind && instruction->function == function;
}

/* If instruction `index` is exp(x - max(x)), the instruction of that maximum; else -1. */
static int maximum_beneath(const tn_kernel *kernel, int index)
{
    const tn_instruction *all = kernel->instructions;
    if (!is_function(&all[index], TN_DO_FUNCTION, TN_EXP))
        return -1;
    const tn_instruction *shifted = &all[all[index].operands[0]];
    if (!is_function(shifted, TN_DO_FUNCTION, TN_SUB))
        return -1;
    const tn_instruction *peak = &all[shifted->operands[1]];
    return is_function(peak, TN_DO_REDUCE, TN_MAX) && peak->operands[0] == shifted->operands[0]
               ? shifted->operands[1]
               : -1;
}

static void find_phases(tn_gpu_study *study)
{
    const tn_kernel *kernel = study->kernel;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *instruction = &kernel->instructions[i];
        tn_gpu_role *role = &study->roles[i];
        role->per_element = kernel->reduced_count == 0 || (instruction->loops & tn_reduced_loops(kernel));
        for (int k = 0; k < instruction->operand_count; k++)
            role->phase = (int)tn_max(role->phase, study->roles[instruction->operands[k]].phase);

        bool sums = is_function(instruction, TN_DO_REDUCE, TN_ADD);
        int peak = sums ? maximum_beneath(kernel, instruction->operands[0]) : -1;
        role->partner = peak >= 0 && study->roles[peak].partner < 0 ? peak : -1;
        if (role->partner >= 0)
            study->roles[peak].partner = i;
        else if (instruction->kind == TN_DO_REDUCE)
            role->phase++;
        study->phase_count = (int)tn_max(study->phase_count, role->phase + 1);
    }
}

/* A pass computes its phase's reductions, stores and checks, and again whatever they need of the elements. */
static void mark_pass(tn_gpu_study *study, int phase)
{
    for (int i = study->kernel->instruction_count - 1; i >= 0; i--) {
        const tn_instruction *instruction = &study->kernel->instructions[i];
        tn_gpu_role *role = &study->roles[i];
        bool has_effect = instruction->kind == TN_DO_STORE || instruction->kind == TN_DO_INDEX;
        role->in_pass[phase] |= instruction->kind == TN_DO_REDUCE
                                    ? role->phase == phase + 1
                                    : has_effect && role->per_element && role->phase == phase;
        if (!role->in_pass[phase])
            continue;
        role->pass_count++;
        study->has_pass[phase] = true;
        if (role->partner >= 0 && role->partner < i) /* a pair's sum needs only what its maximum does */
            continue;
        for (int k = 0; k < instruction->operand_count; k++) {
            tn_gpu_role *operand = &study->roles[instruction->operands[k]];
            operand->in_pass[phase] |= operand->per_element;
        }
    }
}

/* Whether all that an exponential leads to, other than the sum of a pair, is stored in 16-bit floats. */
static bool ends_in_halves(const tn_gpu_study *study, int exponential)
{
    const tn_kernel *kernel = study->kernel;
    bool follows[TN_MAX_INSTRUCTIONS] = {false};
    follows[exponential] = true;
    for (int i = exponential + 1; i < kernel->instruction_count; i++) {
        const tn_instruction *instruction = &kernel->instructions[i];
        bool sums_pair = study->roles[i].partner >= 0 && study->roles[i].partner < i &&
                         instruction->operands[0] == exponential;
        for (int k = 0; k < instruction->operand_count; k++)
            follows[i] |= follows[instruction->operands[k]] && !sums_pair;
        if (follows[i] && instruction->kind == TN_DO_STORE && !tn_is_half(instruction->dtype))
            return false;
    }
    return true;
}

static void mark_quick_exponentials(tn_gpu_study *study)
{
    const tn_kernel *kernel = study->kernel;
    for (int i = 0; i < kernel->instruction_count; i++)
        study->roles[i].is_quick_exp = kernel->instructions[i].dtype != TN_F64 &&
                                       maximum_beneath(kernel, i) >= 0 && ends_in_halves(study, i);
}

/* ---- Packs ---- */

static int cost_of(const tn_instruction *instruction)
{
    if (instruction->kind != TN_DO_FUNCTION)
        return instruction->kind == TN_DO_INDEX ? 20 : instruction->kind != TN_DO_CONSTANT;
    int for_width = tenon_dtype_size(instruction->dtype) == 8 ? 5 : 1;
    switch (instruction->function) {
    case TN_EXP: return 8 * for_width;
    case TN_DIV:
    case TN_SQRT:
    case TN_SIGMOID:
    case TN_LOG:
    case TN_LOG1P:
    case TN_EXPM1:
    case TN_TANH:
    case TN_ERF: return 25 * for_width;
    case TN_POW:
    case TN_REM:
    case TN_SIN:
    case TN_COS:
    case TN_TAN:
    case TN_ASIN:
    case TN_ACOS:
    case TN_ATAN:
    case TN_SINH:
    case TN_COSH:
    case TN_ASINH:
    case TN_ACOSH:
    case TN_ATANH: return 200 * for_width;
    default: return 1;
    }
}

static uint32_t innermost_bit(const tn_kernel *kernel)
{
    return 1u << kernel->loop_count >> 1;
}

static int element_cost(const tn_gpu_study *study)
{
    int cost = 1;
    for (int i = 0; i < study->kernel->instruction_count; i++)
        if (study->kernel->instructions[i].loops & innermost_bit(study->kernel))
            cost += study->roles[i].pass_count * cost_of(&study->kernel->instructions[i]);
    return cost;
}

static const tn_position *position_of(const tn_kernel *kernel, int index)
{
    return &kernel->accesses[kernel->instructions[index].access].position;
}

static bool is_displaced(const tn_instruction *access)
{
    return access->kind == TN_DO_LOAD && access->operand_count > 0;
}

/* Marks the accesses that move along the innermost loop, and returns the lanes that suit them. A store is
 * never wider than one instruction can write, since a warp's writes would then leave gaps. */
static int mark_packed_accesses(tn_gpu_study *study)
{
    const tn_kernel *kernel = study->kernel;
    int64_t lanes = MAX_LANES, narrowest = TN_GPU_PIECE_BYTES;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *instruction = &kernel->instructions[i];
        bool stores = instruction->kind == TN_DO_STORE;
        bool moves = instruction->kind == TN_DO_LOAD && (instruction->loops & innermost_bit(kernel));
        if (!study->roles[i].pass_count || !(stores || moves))
            continue;
        bool is_scattered = is_displaced(instruction) &&
                            (kernel->instructions[instruction->operands[0]].loops & innermost_bit(kernel));
        if (is_scattered || !tn_is_literally(position_of(kernel, i)->strides[kernel->loop_count - 1], 1))
            return 1;
        int64_t size = (int64_t)tenon_dtype_size(instruction->dtype);
        narrowest = tn_min(narrowest, size);
        lanes = tn_min(lanes, (stores ? TN_GPU_PIECE_BYTES : 2 * TN_GPU_PIECE_BYTES) / size);
        study->roles[i].is_packed = true;
        if (stores || (study->lead < 0 && !is_displaced(instruction)))
            study->lead = i;
    }
    return study->lead < 0 ? 1 : (int)tn_min(lanes, TN_GPU_PIECE_BYTES / narrowest);
}

static bool is_multiple(tn_size size, int factor)
{
    if (size->is_constant)
        return size->example % factor == 0;
    for (int i = 0; i < size->term_count; i++)
        if (size->terms[i].coefficient % factor != 0)
            return false;
    return true;
}

/* Sees through the sums of products by which gathers displace their loads. */
static bool gives_multiple(const tn_kernel *kernel, int index, int factor, int depth)
{
    const tn_instruction *value = &kernel->instructions[index];
    if (value->kind == TN_DO_CONSTANT)
        return value->constant.integer % factor == 0;
    bool adds = is_function(value, TN_DO_FUNCTION, TN_ADD);
    if (depth == TN_MAX_RANK || !(adds || is_function(value, TN_DO_FUNCTION, TN_MUL)))
        return false;
    bool first = gives_multiple(kernel, value->operands[0], factor, depth + 1);
    return first == adds ? gives_multiple(kernel, value->operands[1], factor, depth + 1) : first;
}

static bool are_congruent(tn_size a, tn_size b, int modulus)
{
    if (a->is_constant && b->is_constant)
        return ((uint64_t)a->example - (uint64_t)b->example) % (uint64_t)modulus == 0;
    return a == b || (is_multiple(a, modulus) && is_multiple(b, modulus));
}

/* Only what algebra shows is used, so that the form of a kernel does not change from one size to the next. */
static void find_alignment(tn_gpu_study *study)
{
    const tn_kernel *kernel = study->kernel;
    int innermost = kernel->loop_count - 1, lanes = study->lanes;
    const tn_position *lead = position_of(kernel, study->lead);
    study->is_peeled = !is_multiple(kernel->extents[innermost], lanes) || !is_multiple(lead->offset, lanes);
    for (int loop = 0; loop < innermost; loop++)
        study->is_peeled |= !is_multiple(lead->strides[loop], lanes);

    for (int i = 0; i < kernel->instruction_count; i++) {
        if (!study->roles[i].is_packed)
            continue;
        const tn_position *own = position_of(kernel, i);
        bool in_step = are_congruent(own->offset, lead->offset, lanes);
        for (int loop = 0; loop < innermost; loop++)
            in_step &= are_congruent(own->strides[loop], lead->strides[loop], lanes);
        if (is_displaced(&kernel->instructions[i]))
            in_step &= gives_multiple(kernel, kernel->instructions[i].operands[0], lanes, 0);
        study->out_of_step |= (uint32_t)!in_step << kernel->instructions[i].access;
    }
}

static void choose_lanes(tn_gpu_study *study)
{
    const tn_kernel *kernel = study->kernel;
    study->lead = -1;
    study->lanes = kernel->loop_count > 0 ? mark_packed_accesses(study) : 1;
    if (study->lanes > 1)
        find_alignment(study);
    if (study->lanes == 1 || study->lanes * element_cost(study) > MAX_PACK_COST ||
        kernel->extents[kernel->loop_count - 1]->high < study->lanes ||
        (study->is_peeled && kernel->reduced_count > 1)) {
        study->lanes = 1;
        study->is_peeled = false;
        study->out_of_step = 0;
        for (int i = 0; i < kernel->instruction_count; i++)
            study->roles[i].is_packed = kernel->instructions[i].kind == TN_DO_LOAD &&
                                        kernel->instructions[i].operand_count == 0 &&
                                        study->roles[i].pass_count;
    }
}

/* A load that all rows share comes from a cache, and need not take up registers before its one use. A
 * displaced one has to wait for its displacement. */
static void choose_thread_packs(tn_gpu_study *study)
{
    const tn_kernel *kernel = study->kernel;
    int parallel_count = kernel->loop_count - kernel->reduced_count;
    int64_t registers = 0, early_bytes = 0, longest = 1;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *instruction = &kernel->instructions[i];
        tn_gpu_role *role = &study->roles[i];
        if (instruction->kind != TN_DO_LOAD || !role->is_packed || is_displaced(instruction))
            continue;
        int size = (int)tenon_dtype_size(instruction->dtype);
        bool is_shared = parallel_count > 0 && !(instruction->loops & ~tn_reduced_loops(kernel));
        role->is_early = role->pass_count > 1 || !is_shared;
        registers += role->is_early * tn_divide_up((int64_t)study->lanes * size, 4);
        early_bytes += role->is_early ? size : 0;
        study->reread_bytes += role->pass_count > 1 ? size : 0;
    }
    for (int loop = parallel_count; loop < kernel->loop_count; loop++)
        longest = tn_saturating_multiply(longest, tn_max(kernel->extents[loop]->high, 1));

    int64_t scalars = MAX_THREAD_SCALARS;
    while (!study->reread_bytes && early_bytes && scalars * early_bytes < SCALAR_BYTES_IN_FLIGHT &&
           scalars < MAX_STREAMED_SCALARS)
        scalars *= 2;

    /* A short row is read by one warp. */
    int64_t packs = study->lanes > 1 ? tn_min(MAX_THREAD_ELEMENTS / study->lanes,
                                              tn_divide_up(longest, 32 * (int64_t)study->lanes))
                                     : tn_min(scalars, longest);
    packs = tn_min(packs, REGISTERS_FOR_PACKS / tn_max(registers, 1));
    packs = tn_min(packs, MAX_UNROLLED_COST / (study->lanes * element_cost(study)));
    study->thread_packs = (int)tn_max(packs, 1);
    study->can_reside = study->reread_bytes > 0 && registers <= REGISTERS_FOR_PACKS;
}

const tn_gpu_study *tn_gpu_study_loops(tn_arena *arena, const tn_kernel *kernel)
{
    tn_gpu_study *study = TN_NEW(arena, tn_gpu_study, 1);
    study->kernel = kernel;
    study->roles = TN_NEW(arena, tn_gpu_role, kernel->instruction_count);
    find_phases(study);
    study->has_pass = TN_NEW(arena, bool, study->phase_count);
    for (int i = 0; i < kernel->instruction_count; i++)
        study->roles[i].in_pass = TN_NEW(arena, bool, study->phase_count);
    for (int phase = 0; phase < study->phase_count; phase++)
        mark_pass(study, phase);
    mark_quick_exponentials(study);
    choose_lanes(study);
    if (kernel->reduced_count > 0)
        choose_thread_packs(study);
    return study;
}
