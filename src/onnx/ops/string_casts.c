/* Numbers to text and back, with a decimal point whatever the program's locale. */
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "onnx/ops/strings.h"

enum { NUMBER_ROOM = 40 };

/* Gives the thread's own locale. Nothing may raise until leave_plain_locale(). */
static locale_t enter_plain_locale(tn_arena *arena)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        tn_raise(arena, TENON_OUT_OF_MEMORY, "out of memory");
    return uselocale(plain);
}

static void leave_plain_locale(locale_t own)
{
    freelocale(uselocale(own));
}

/* ---- Reading ---- */

/* Whether something was read from `text`, and only blanks follow it. */
static bool is_used_up(const char *text, const char *end)
{
    return end != text && end[strspn(end, " \t\r\n")] == 0;
}

static bool read_number(const char *text, tn_dtype dtype, tn_scalar *out_value)
{
    char *end;
    if (tn_is_integer(dtype)) {
        /* A double would lose the low digits of a long integer. */
        out_value->integer = dtype == TN_U64 ? (int64_t)strtoull(text, &end, 10) : strtoll(text, &end, 10);
        if (is_used_up(text, end))
            return true;
    }
    tn_scalar real = {.real = dtype == TN_F32 ? strtof(text, &end) : strtod(text, &end)};
    *out_value = tn_scalar_cast(real, TN_F64, dtype);
    return is_used_up(text, end);
}

static void read_numbers(const tn_host_call *call)
{
    const tenon_tensor *result = call->result;
    int64_t count = tn_count_of(result), done = 0;
    tn_scalar value;
    locale_t own = enter_plain_locale(call->arena);
    while (done < count && read_number(tn_string_at(call->operands, done), result->dtype, &value))
        tn_scalar_store(result->dtype, result->data, done++, value);
    leave_plain_locale(own);
    if (done < count)
        tn_raise(
            call->arena, TENON_INVALID_ARGUMENT,
            "the string \"%.100s\" is not a number; give text such as \"3\", \"-1.5e3\", \"INF\" or \"NaN\"",
            tn_string_at(call->operands, done));
}

/* ---- Writing ---- */

static void write_finite(char *text, double value, tn_dtype dtype)
{
    int digits = 0;
    tn_scalar reread;
    do {
        snprintf(text, NUMBER_ROOM, "%.*e", digits++, value);
        read_number(text, dtype, &reread);
    } while (reread.real != value && digits < 17);
    long exponent = strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, NUMBER_ROOM, "%.*f", (int)tn_max(digits - 1 - exponent, 0), value);
}

static void write_number(char *text, tn_scalar value, tn_dtype dtype)
{
    if (dtype == TN_U64)
        snprintf(text, NUMBER_ROOM, "%" PRIu64, (uint64_t)value.integer);
    else if (!tn_is_float(dtype))
        snprintf(text, NUMBER_ROOM, "%" PRId64, value.integer);
    else if (isfinite(value.real))
        write_finite(text, value.real, tn_compute_dtype(dtype));
    else
        snprintf(text, NUMBER_ROOM, "%s", isnan(value.real) ? "NaN" : value.real < 0 ? "-INF" : "INF");
}

static void write_numbers(const tn_host_call *call)
{
    const tenon_tensor *x = call->operands;
    int64_t count = tn_count_of(x);
    const char **strings = call->result->data;
    char *text = tn_arena_allocate(call->arena, (size_t)count, NUMBER_ROOM);
    locale_t own = enter_plain_locale(call->arena);
    for (int64_t i = 0; i < count; i++, text += NUMBER_ROOM) {
        write_number(text, tn_scalar_load(x->dtype, x->data, i), x->dtype);
        strings[i] = text;
    }
    leave_plain_locale(own);
}

tn_value tn_cast_strings(tn_builder *b, tn_value x, tn_dtype dtype)
{
    if (x->dtype == dtype)
        return x;
    tn_shape shape = tn_shape_of(x);
    tn_host_work reading = {"read_numbers", read_numbers}, writing = {"write_numbers", write_numbers};
    return tn_host(b, dtype == TENON_STRING ? writing : reading, &x, 1, dtype, &shape);
}
