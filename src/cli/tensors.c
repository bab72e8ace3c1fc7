/* Reading, writing and describing the elements of dense host tensors. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "cli.h"

#define ELEMENT(type) (((type *)tensor->data)[index])

void cli_free_tensors(cli_tensors tensors)
{
    for (size_t i = 0; i < tensors.count; i++)
        tenon_tensor_free(&tensors.items[i]);
}

bool cli_is_float(tenon_dtype dtype)
{
    return dtype == TENON_FLOAT16 || dtype == TENON_BFLOAT16 || dtype == TENON_FLOAT32 ||
           dtype == TENON_FLOAT64;
}

/* Saturates, so that an absurd shape fails when it is allocated. */
int64_t cli_element_count(int rank, const int64_t *shape)
{
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++) {
        if (__builtin_mul_overflow(count, shape[axis], &count))
            count = INT64_MAX;
    }
    return count;
}

/* float16 and bfloat16 are each a sign, an exponent and `fraction_bits` of fraction. */
static double from_16_bits(uint16_t bits, int fraction_bits)
{
    int top = 0x7fff >> fraction_bits, exponent = (bits & 0x7fff) >> fraction_bits, bias = top / 2;
    double fraction = ldexp(bits & ((1 << fraction_bits) - 1), -fraction_bits);
    double magnitude = exponent == top ? (fraction != 0 ? NAN : INFINITY)
                       : exponent == 0 ? ldexp(fraction, 1 - bias)
                                       : ldexp(1 + fraction, exponent - bias);
    return bits >> 15 ? -magnitude : magnitude;
}

static uint16_t to_16_bits(double value, int fraction_bits)
{
    int bias = (0x7fff >> fraction_bits) / 2, exponent;
    double fraction = 2 * frexp(fabs(value), &exponent) - 1;
    exponent += bias - 1;
    if (value == 0 || exponent <= 0)
        return 0;
    return (uint16_t)((value < 0) << 15 | exponent << fraction_bits | (int)ldexp(fraction, fraction_bits));
}

double cli_element(const tenon_tensor *tensor, int64_t index)
{
    switch (tensor->dtype) {
    case TENON_FLOAT16: return from_16_bits(ELEMENT(uint16_t), 10);
    case TENON_BFLOAT16: return from_16_bits(ELEMENT(uint16_t), 7);
    case TENON_FLOAT32: return ELEMENT(float);
    case TENON_FLOAT64: return ELEMENT(double);
    case TENON_INT8: return ELEMENT(int8_t);
    case TENON_INT16: return ELEMENT(int16_t);
    case TENON_INT32: return ELEMENT(int32_t);
    case TENON_INT64: return (double)ELEMENT(int64_t);
    case TENON_UINT16: return ELEMENT(uint16_t);
    case TENON_UINT32: return ELEMENT(uint32_t);
    case TENON_UINT64: return (double)ELEMENT(uint64_t);
    default: return ELEMENT(uint8_t);
    }
}

const char *cli_element_text(const tenon_tensor *tensor, int64_t index)
{
    if (tensor->dtype == TENON_INT64)
        return cli_format("%" PRId64, ELEMENT(int64_t));
    if (tensor->dtype == TENON_UINT64)
        return cli_format("%" PRIu64, ELEMENT(uint64_t));
    int digits = tensor->dtype == TENON_FLOAT64 || !cli_is_float(tensor->dtype) ? 17 : 9;
    return cli_format("%.*g", digits, cli_element(tensor, index));
}

void cli_set_element(tenon_tensor *tensor, int64_t index, double value)
{
    size_t size = tenon_dtype_size(tensor->dtype);
    int64_t integer = (int64_t)value;
    switch (tensor->dtype) {
    case TENON_FLOAT16: ELEMENT(uint16_t) = to_16_bits(value, 10); break;
    case TENON_BFLOAT16: ELEMENT(uint16_t) = to_16_bits(value, 7); break;
    case TENON_FLOAT32: ELEMENT(float) = (float)value; break;
    case TENON_FLOAT64: ELEMENT(double) = value; break;
    default: memcpy((char *)tensor->data + (size_t)index * size, &integer, size); /* the low bytes */
    }
}

const char *cli_shape_text(int rank, const int64_t *shape)
{
    const char *text = "";
    for (int axis = 0; axis < rank; axis++)
        text = cli_format("%s%s%" PRId64, text, axis ? ", " : "", shape[axis]);
    return cli_format("[%s]", text);
}

void cli_json_tensor(const tenon_tensor *tensor)
{
    cli_json_text("name", tensor->name);
    cli_json_text("dtype", tenon_dtype_name(tensor->dtype));
    cli_json_word("shape", cli_shape_text(tensor->rank, tensor->shape));
}
