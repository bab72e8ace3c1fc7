#include "device/gpu/printer.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

const char *tn_gpu_format(tn_gpu_printer *p, const char *format, ...)
{
    tn_text text = {.arena = p->arena};
    va_list arguments;
    va_start(arguments, format);
    tn_print_list(&text, format, arguments);
    va_end(arguments);
    return tn_text_string(&text);
}

const char *tn_gpu_held_type(tn_dtype dtype)
{
    return tn_gpu_type_name(tn_compute_dtype(dtype));
}

static const char *parameter(tn_gpu_printer *p, tn_gpu_parameter wanted)
{
    return tn_gpu_format(p, "p.%s", tn_gpu_parameter_name(p->arena, p->parameters, wanted));
}

static const char *integer(tn_gpu_printer *p, int64_t value)
{
    if (value == INT64_MIN) /* C would negate a literal that is too large */
        return tn_gpu_format(p, "(-%" PRId64 " - 1)", INT64_MAX);
    return tn_gpu_format(p, "%" PRId64, value);
}

/* Floats are given by their bits, which also covers NaN and the infinities. */
static const char *constant(tn_gpu_printer *p, tn_dtype dtype, tn_scalar value)
{
    if (dtype == TN_F64)
        return tn_gpu_format(p, "__longlong_as_double(0x%016" PRIx64 "ull) /* %g */", (uint64_t)value.integer,
                             value.real);
    if (!tn_is_float(dtype))
        return tn_gpu_format(p, "(%s)%s", tn_gpu_held_type(dtype), integer(p, value.integer));
    uint32_t bits;
    tn_scalar_store(TN_F32, &bits, 0, value);
    return tn_gpu_format(p, "__uint_as_float(0x%08" PRIx32 "u) /* %g */", bits, value.real);
}

const char *tn_gpu_size(tn_gpu_printer *p, tn_size size)
{
    return size->is_constant ? integer(p, size->example)
                             : parameter(p, (tn_gpu_parameter){TN_PASS_SIZE, .size = size});
}

const char *tn_gpu_point_count(tn_gpu_printer *p, int first, int end)
{
    tn_text product = {.arena = p->arena};
    for (int loop = first; loop < end; loop++)
        tn_print(&product, "%s(count_t)%s", loop > first ? " * " : "",
                 tn_gpu_size(p, p->kernel->extents[loop]));
    return first < end ? tn_text_string(&product) : "1";
}

/* Σ stride · coordinate, with a cast before each coordinate and one before each stride that is a parameter.
 */
static const char *strided_sum(tn_gpu_printer *p, const tn_position *position, int loop_end,
                               const char *coordinate_cast, const char *stride_cast)
{
    tn_text sum = {.arena = p->arena};
    int terms = 0;
    for (int loop = 0; loop < loop_end; loop++) {
        tn_size stride = position->strides[loop];
        if (tn_is_literally(stride, 0))
            continue;
        tn_print(&sum, "%s%sc%d", terms++ ? " + " : "", coordinate_cast, loop);
        if (!tn_is_literally(stride, 1))
            tn_print(&sum, " * %s%s", stride->is_constant ? "" : stride_cast, tn_gpu_size(p, stride));
    }
    return terms ? tn_text_string(&sum) : "0";
}

const char *tn_gpu_address(tn_gpu_printer *p, const tn_instruction *access, int loop_end)
{
    bool loads = access->kind == TN_DO_LOAD;
    const char *base = parameter(
        p, (tn_gpu_parameter){loads ? TN_PASS_SOURCE : TN_PASS_DESTINATION, access->access, access->dtype});
    const char *sum =
        strided_sum(p, &p->kernel->accesses[access->access].position, loop_end, "", "(index_t)");
    if (loads && access->operand_count > 0)
        return tn_gpu_format(p, "%s + (%s + v%d)", base, sum, access->operands[0]);
    return tn_gpu_format(p, "%s + (%s)", base, sum);
}

/* A position is a value of the model's, which may be anything, so it is summed in wrapping 64 bits. */
static const char *position_value(tn_gpu_printer *p, const tn_position *position)
{
    const char *sum = strided_sum(p, position, p->kernel->loop_count, "(u64)", "");
    if (tn_is_literally(position->offset, 0))
        return tn_gpu_format(p, "(i64)(%s)", sum);
    return tn_gpu_format(p, "(i64)(%s + %s)", sum, tn_gpu_size(p, position->offset));
}

static const char *function_value(tn_gpu_printer *p, const tn_instruction *instruction)
{
    tn_text call = {.arena = p->arena};
    tn_print(&call, "do_%s", tn_functions[instruction->function].name);
    if (instruction->function == TN_CAST)
        tn_print(&call, "<%s>", tn_gpu_type_name(instruction->dtype));
    if (instruction->function == TN_REINTERPRET)
        tn_print(&call, "<%s, %s>", tn_gpu_type_name(instruction->dtype),
                 tn_gpu_type_name(p->kernel->instructions[instruction->operands[0]].dtype));
    for (int i = 0; i < instruction->operand_count; i++)
        tn_print(&call, "%sv%d", i ? ", " : "(", instruction->operands[i]);
    tn_print(&call, ")");
    return tn_text_string(&call);
}

static const char *checked_value(tn_gpu_printer *p, const tn_instruction *instruction)
{
    const char *limit = tn_gpu_size(p, instruction->check.limit);
    const char *record = parameter(p, (tn_gpu_parameter){TN_PASS_FAULT});
    const char *site = parameter(p, (tn_gpu_parameter){TN_PASS_SITE, instruction->check.site});
    return tn_gpu_format(p, "check_index(v%d, %s, %s, %s, %s)", instruction->operands[0], limit,
                         instruction->check.wraps ? "true" : "false", record, site);
}

const char *tn_gpu_value(tn_gpu_printer *p, const tn_instruction *instruction)
{
    tn_dtype dtype = instruction->dtype;
    switch (instruction->kind) {
    case TN_DO_CONSTANT: return constant(p, dtype, instruction->constant);
    case TN_DO_POSITION: return position_value(p, instruction->position);
    case TN_DO_FUNCTION: return function_value(p, instruction);
    case TN_DO_INDEX: return checked_value(p, instruction);
    case TN_DO_REDUCE: return constant(p, dtype, tn_reduction_identity(instruction->function, dtype));
    case TN_DO_LOAD:
        return tn_gpu_format(p, "load(%s)", tn_gpu_address(p, instruction, p->kernel->loop_count));
    case TN_DO_RESULT: return "result";
    case TN_DO_STORE: break;
    }
    assert(!"a store has no value");
    return "";
}

void tn_gpu_line(tn_gpu_printer *p, const char *format, ...)
{
    p->depth -= format[0] == '}';
    tn_print(&p->body, "%*s", 4 * p->depth, "");
    va_list arguments;
    va_start(arguments, format);
    tn_print_list(&p->body, format, arguments);
    va_end(arguments);
    tn_print(&p->body, "\n");
    p->depth += format[strlen(format) - 1] == '{';
}

void tn_gpu_print_instruction(tn_gpu_printer *p, int index, const char *store_condition)
{
    const tn_instruction *instruction = &p->kernel->instructions[index];
    if (instruction->kind != TN_DO_STORE) {
        tn_gpu_line(p, "%s v%d = %s;", tn_gpu_held_type(instruction->dtype), index,
                    tn_gpu_value(p, instruction));
        return;
    }
    const char *address = tn_gpu_address(p, instruction, p->kernel->loop_count);
    if (store_condition)
        tn_gpu_line(p, "if (%s) store(%s, v%d);", store_condition, address, instruction->operands[0]);
    else
        tn_gpu_line(p, "store(%s, v%d);", address, instruction->operands[0]);
}

void tn_gpu_print_coordinates(tn_gpu_printer *p, const char *point, int first, int end)
{
    if (end - first > 1) {
        tn_gpu_line(p, "count_t rest%d = %s;", first, point);
        point = tn_gpu_format(p, "rest%d", first);
    }
    for (int loop = end - 1; loop > first; loop--)
        tn_gpu_line(p, "index_t c%d = take_coordinate(%s, %s);", loop, point,
                    tn_gpu_size(p, p->kernel->extents[loop]));
    if (end > first)
        tn_gpu_line(p, "index_t c%d = %s;", first, point);
}
