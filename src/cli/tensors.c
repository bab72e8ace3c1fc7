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

tenon_tensor *cli_find_tensor(cli_tensors tensors, const char *name)
{
    for (size_t i = 0; i < tensors.count; i++) {
        if (strcmp(tensors.items[i].name, name) == 0)
            return &tensors.items[i];
    }
    return NULL;
}

/* A float of 16 bits or fewer. The exponent has the bits that the sign and the fraction leave. */
typedef struct small_float {
    tenon_dtype dtype;
    int bits, fraction_bits, bias;
    enum { AS_IN_IEEE, ALL_ONES_IS_NAN, MINUS_ZERO_IS_NAN, ALWAYS_FINITE } specials;
} small_float;

static const small_float *find_small_float(tenon_dtype dtype)
{
    static const small_float formats[] = {
        {TENON_FLOAT16, 16, 10, 15, AS_IN_IEEE},         {TENON_BFLOAT16, 16, 7, 127, AS_IN_IEEE},
        {TENON_FLOAT8_E4M3FN, 8, 3, 7, ALL_ONES_IS_NAN}, {TENON_FLOAT8_E4M3FNUZ, 8, 3, 8, MINUS_ZERO_IS_NAN},
        {TENON_FLOAT8_E5M2, 8, 2, 15, AS_IN_IEEE},       {TENON_FLOAT8_E5M2FNUZ, 8, 2, 16, MINUS_ZERO_IS_NAN},
        {TENON_FLOAT4_E2M1FN, 4, 1, 1, ALWAYS_FINITE},
    };
    for (size_t i = 0; i < CLI_COUNT_OF(formats); i++) {
        if (formats[i].dtype == dtype)
            return &formats[i];
    }
    return NULL;
}

bool cli_is_container(tenon_dtype dtype)
{
    return dtype == TENON_SEQUENCE || dtype == TENON_MAP;
}

bool cli_is_float(tenon_dtype dtype)
{
    return dtype == TENON_FLOAT32 || dtype == TENON_FLOAT64 || dtype == TENON_FLOAT8_E8M0FNU ||
           find_small_float(dtype);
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

static double decode(const small_float *format, int code)
{
    int sign = 1 << (format->bits - 1), magnitude = code & (sign - 1), one = 1 << format->fraction_bits;
    int exponent = magnitude / one, fraction = magnitude % one;
    double value =
        ldexp(exponent ? one + fraction : 2 * fraction, exponent - format->bias - format->fraction_bits);
    if (format->specials == AS_IN_IEEE && magnitude >= sign - one)
        value = fraction ? NAN : INFINITY;
    if ((format->specials == ALL_ONES_IS_NAN && magnitude == sign - 1) ||
        (format->specials == MINUS_ZERO_IS_NAN && code == sign))
        value = NAN;
    return code & sign ? -value : value;
}

static int encode(const small_float *format, double value)
{
    int exponent;
    double fraction = 2 * frexp(fabs(value), &exponent) - 1;
    exponent += format->bias - 1;
    if (value == 0 || exponent <= 0)
        return 0;
    return (value < 0) << (format->bits - 1) | exponent << format->fraction_bits |
           (int)ldexp(fraction, format->fraction_bits);
}

double cli_element(const tenon_tensor *tensor, int64_t index)
{
    const small_float *format = tensor->dtype == TENON_FLOAT32 ? NULL : find_small_float(tensor->dtype);
    if (format)
        return decode(format, format->bits == 16 ? ELEMENT(uint16_t) : ELEMENT(uint8_t));
    switch (tensor->dtype) {
    case TENON_STRING: return NAN;
    case TENON_FLOAT8_E8M0FNU:
        return ELEMENT(uint8_t) == UINT8_MAX ? NAN : ldexp(1, ELEMENT(uint8_t) - INT8_MAX);
    case TENON_UINT4: return ELEMENT(uint8_t) & 15;
    case TENON_UINT2: return ELEMENT(uint8_t) & 3;
    case TENON_INT4: return ((ELEMENT(uint8_t) & 15) ^ 8) - 8;
    case TENON_INT2: return ((ELEMENT(uint8_t) & 3) ^ 2) - 2;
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
    if (tensor->dtype == TENON_STRING)
        return ELEMENT(const char *);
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
    const small_float *format = find_small_float(tensor->dtype);
    int64_t integer = format ? encode(format, value) : (int64_t)value;
    switch (tensor->dtype) {
    case TENON_STRING: ELEMENT(const char *) = cli_format("%g", value); break;
    case TENON_FLOAT8_E8M0FNU:
        ELEMENT(uint8_t) = (uint8_t)(INT8_MAX + (value == 0 ? 0 : ilogb(value)));
        break;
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
