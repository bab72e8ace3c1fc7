/* Whether a value is the one that was wanted. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "cli.h"

static double largest_finite_magnitude(const tenon_tensor *tensor, int64_t count)
{
    double largest = 0;
    for (int64_t i = 0; i < count; i++) {
        double magnitude = fabs(cli_element(tensor, i));
        if (isfinite(magnitude) && magnitude > largest)
            largest = magnitude;
    }
    return largest;
}

static const char *position_text(const tenon_tensor *tensor, int64_t index)
{
    int64_t *position = CLI_NEW(int64_t, (size_t)tensor->rank);
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        position[axis] = index % tensor->shape[axis];
        index /= tensor->shape[axis];
    }
    return cli_shape_text(tensor->rank, position);
}

static const char *compare_items(const tenon_tensor *got, const tenon_tensor *want, const cli_bounds *bounds,
                                 double *out_largest_error)
{
    for (int64_t i = 0; i < want->shape[0]; i++) {
        double error;
        const char *mismatch = cli_find_mismatch((const tenon_tensor *)got->data + i,
                                                 (const tenon_tensor *)want->data + i, bounds, &error);
        *out_largest_error = fmax(*out_largest_error, error);
        if (mismatch)
            return cli_format("item %" PRId64 ": %s", i, mismatch);
    }
    return NULL;
}

static bool is_identical(const tenon_tensor *got, const tenon_tensor *want, int64_t index)
{
    size_t size = tenon_dtype_size(want->dtype), offset = (size_t)index * size;
    if (want->dtype == TENON_STRING)
        return strcmp(cli_element_text(got, index), cli_element_text(want, index)) == 0;
    return memcmp((char *)got->data + offset, (char *)want->data + offset, size) == 0 ||
           (size == 1 && cli_element(got, index) == cli_element(want, index));
}

const char *cli_find_mismatch(const tenon_tensor *got, const tenon_tensor *want,
                              const cli_bounds *given_bounds, double *out_largest_error)
{
    const char *got_shape = cli_shape_text(got->rank, got->shape);
    const char *wanted_shape = cli_shape_text(want->rank, want->shape);
    *out_largest_error = NAN;
    if (got->dtype != want->dtype || strcmp(got_shape, wanted_shape) != 0)
        return cli_format("%s %s, not %s %s", tenon_dtype_name(got->dtype), got_shape,
                          tenon_dtype_name(want->dtype), wanted_shape);

    *out_largest_error = 0;
    if (cli_is_container(want->dtype))
        return compare_items(got, want, given_bounds, out_largest_error);
    int64_t count = want->dtype ? cli_element_count(want->rank, want->shape) : 0, wrong = 0, first_wrong = 0;
    cli_bounds bounds = given_bounds ? *given_bounds : cli_default_bounds(want->dtype);
    double slack = bounds.absolute + bounds.peak * largest_finite_magnitude(want, count);
    for (int64_t i = 0; i < count; i++) {
        if (is_identical(got, want, i))
            continue;
        double value = cli_element(got, i), wanted = cli_element(want, i), error = fabs(value - wanted);
        if (cli_is_float(want->dtype) && isnan(value) && isnan(wanted))
            continue;
        *out_largest_error = fmax(*out_largest_error, isnan(error) ? INFINITY : error);
        bool close =
            cli_is_float(want->dtype) && isfinite(error) && error <= slack + bounds.relative * fabs(wanted);
        if (!close && wrong++ == 0)
            first_wrong = i;
    }
    if (wrong == 0)
        return NULL;
    return cli_format("%" PRId64 " of %" PRId64 " differ, first at %s: %s for %s", wrong, count,
                      position_text(want, first_wrong), cli_element_text(got, first_wrong),
                      cli_element_text(want, first_wrong));
}
