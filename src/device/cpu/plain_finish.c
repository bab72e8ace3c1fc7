/* Recognising an epilogue that is a tn_plain_finish. Each matcher is given an instruction, takes one layer
 * off it if that is of the form, and returns what lies beneath. */
#include <math.h>

#include "device/cpu/chain.h"
#include "device/cpu/interpreter.h"

typedef const tn_instruction *instruction;

static instruction operand_of(const tn_bound_chain *bound, instruction in, int index)
{
    return &bound->chain->kernel->instructions[in->operands[index]];
}

static bool is_function(instruction in, tn_function function)
{
    return in->kind == TN_DO_FUNCTION && in->function == function && in->dtype == TN_F32;
}

static instruction beneath_constant(const tn_bound_chain *bound, instruction in, tn_function function,
                                    bool *out_found, float *out_constant)
{
    *out_found = is_function(in, function) && operand_of(bound, in, 1)->kind == TN_DO_CONSTANT;
    if (!*out_found)
        return in;
    *out_constant = (float)operand_of(bound, in, 1)->constant.real;
    return operand_of(bound, in, 0);
}

static instruction beneath_clamp(const tn_bound_chain *bound, instruction in, tn_plain_finish *finish)
{
    in = beneath_constant(bound, in, TN_MIN, &finish->has_ceiling, &finish->ceiling);
    return beneath_constant(bound, in, TN_MAX, &finish->has_floor, &finish->floor);
}

static instruction beneath_activation(const tn_bound_chain *bound, instruction in, tn_plain_finish *finish)
{
    if (!is_function(in, TN_MUL))
        return beneath_clamp(bound, in, finish);
    bool has_offset, has_slope;
    instruction gate = beneath_clamp(bound, operand_of(bound, in, 1), finish);
    gate = beneath_constant(bound, gate, TN_ADD, &has_offset, &finish->offset);
    gate = beneath_constant(bound, gate, TN_MUL, &has_slope, &finish->slope);
    finish->gates = has_offset && has_slope && isnormal(finish->slope) && isfinite(finish->offset) &&
                    finish->has_floor && finish->has_ceiling && gate == operand_of(bound, in, 0);
    return finish->gates ? gate : in;
}

static bool is_dense(const tn_bound_chain *bound, instruction in)
{
    return tn_strides_follow_points(bound->loop_count, bound->extents, bound->accesses[in->access].strides);
}

static bool is_by_column(const tn_bound_chain *bound, instruction in)
{
    bool found = true;
    for (int loop = 0; loop < bound->loop_count; loop++)
        found &= bound->accesses[in->access].strides[loop] == (loop == bound->loop_count - 1);
    return found;
}

static instruction beneath_addend(const tn_bound_chain *bound, instruction in,
                                  bool (*lies_so)(const tn_bound_chain *, instruction),
                                  const char **out_addend)
{
    for (int side = 0; side < 2 && is_function(in, TN_ADD); side++) {
        instruction load = operand_of(bound, in, side);
        if (load->kind == TN_DO_LOAD && lies_so(bound, load)) {
            *out_addend = bound->accesses[load->access].data;
            return operand_of(bound, in, 1 - side);
        }
    }
    return in;
}

tn_plain_finish tn_match_plain_finish(const tn_bound_chain *bound)
{
    const tn_kernel *kernel = bound->chain->kernel;
    instruction store = &kernel->instructions[kernel->instruction_count - 1];
    if (store->dtype != TN_F32 || store[-1].kind == TN_DO_STORE || !is_dense(bound, store))
        return (tn_plain_finish){0};
    tn_plain_finish finish = {bound->accesses[store->access].data,
                              .bias_count = bound->extents[bound->loop_count - 1]};
    instruction in = beneath_activation(bound, operand_of(bound, store, 0), &finish);
    in = beneath_addend(bound, in, is_dense, &finish.residual);
    in = beneath_addend(bound, in, is_by_column, &finish.bias);
    bool has_plain_bounds =
        !isnan(finish.floor) && !isnan(finish.ceiling) && (!finish.has_ceiling || finish.ceiling != 0);
    return in->kind == TN_DO_RESULT && has_plain_bounds ? finish : (tn_plain_finish){0};
}
