/* The wording of errors that name a node, which the reference and every device share. */
#include <inttypes.h>

#include "ir/graph.h"
#include "shape/bindings.h"

void tn_error_at(tenon_error *error, const tn_origin *origin)
{
    if (origin)
        tn_error_prepend(error, "node \"%.200s\" (%.60s): ", origin->name, origin->op_type);
}

tenon_status tn_index_error(tenon_error *error, const tn_origin *origin, int64_t index, int64_t axis_size)
{
    tn_error(error, TENON_INVALID_ARGUMENT,
             "index %" PRId64 " is out of range for an axis of size %" PRId64
             "; check the ids, labels or positions that were fed to the model",
             index, axis_size);
    tn_error_at(error, origin);
    return TENON_INVALID_ARGUMENT;
}

tenon_status tn_size_error(tenon_error *error, const tn_origin *origin)
{
    tn_error(error, TENON_INVALID_ARGUMENT,
             "these inputs make a tensor too large to hold; check their sizes and values");
    tn_error_at(error, origin);
    return TENON_INVALID_ARGUMENT;
}

tenon_status tn_check_requirement(tn_value requirement, int64_t left, int64_t right, tenon_error *error)
{
    tn_comparison comparison = requirement->attributes.requirement.comparison;
    const char *message = requirement->attributes.requirement.message;
    if (comparison == TN_MUST_NOT_RUN)
        return left ? tn_error(error, TENON_INVALID_ARGUMENT, "%s", message) : TENON_OK;
    if (left == TN_SIZE_OVERFLOW || right == TN_SIZE_OVERFLOW)
        return tn_size_error(error, requirement->origin);
    if (comparison == TN_MUST_EQUAL ? left == right : left <= right)
        return TENON_OK;
    tn_error(error, TENON_INVALID_ARGUMENT,
             "%s, but %" PRId64 " is %s %" PRId64 "; check the input values that these sizes come from",
             message, left, comparison == TN_MUST_EQUAL ? "not" : "more than", right);
    tn_error_at(error, requirement->origin);
    return TENON_INVALID_ARGUMENT;
}
