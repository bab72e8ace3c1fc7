/* Applying a tn_plain_finish to sums that are still in registers. It rounds as the chain for it would. */
#ifndef TN_DEVICE_CPU_ISA_PLAIN_FINISH_H
#define TN_DEVICE_CPU_ISA_PLAIN_FINISH_H

#include "device/cpu/heavy.h"
#include "device/cpu/isa/vector.h"

/* For a result whose rows are `pitch` long. */
static inline bool finishes_plainly(const tn_sink *sink, int64_t pitch)
{
    return sink->plain.out && (!sink->plain.bias || sink->plain.bias_count == pitch);
}

#define FOR_EACH_SUM UNROLLED_FOR (int i = 0; i < rows * vectors; i++)

TEMPLATE vector at_least(vector x, vector floor)
{
    return vector_select(vector_is_nan(x), x, vector_max(x, floor));
}

/* `sums` are [rows, vectors], the first of which is element `first` of the result, in its column `column`. */
TEMPLATE void finish_plainly(int rows, int vectors, vector *sums, const tn_plain_finish *finish,
                             int64_t first, int64_t column, int64_t pitch)
{
    if (finish->bias) {
        const char *bias = finish->bias + column * FLOAT_BYTES;
        FOR_EACH_SUM sums[i] += vector_load(bias + i % vectors * VECTOR_BYTES);
    }
    if (finish->residual) {
        const char *row = finish->residual + first * FLOAT_BYTES;
        FOR_EACH_SUM
        {
            row += i && i % vectors == 0 ? pitch * FLOAT_BYTES : 0;
            FORGET_ORIGIN(row);
            sums[i] += vector_load(row + i % vectors * VECTOR_BYTES);
        }
    }
    vector floor = vector_of(finish->floor), ceiling = vector_of(finish->ceiling);
    if (finish->gates) {
        /* The gate is NaN only if the sum is, which the product passes on. */
        FOR_EACH_SUM sums[i] *=
            vector_min(ceiling, vector_max(sums[i] * finish->slope + finish->offset, floor));
    } else {
        if (finish->has_floor)
            FOR_EACH_SUM sums[i] = at_least(sums[i], floor);
        if (finish->has_ceiling)
            FOR_EACH_SUM sums[i] = vector_min(ceiling, sums[i]);
    }
    char *out = finish->out + first * FLOAT_BYTES;
    FOR_EACH_SUM
    {
        out += i && i % vectors == 0 ? pitch * FLOAT_BYTES : 0;
        FORGET_ORIGIN(out);
        vector_store(out + i % vectors * VECTOR_BYTES, sums[i]);
    }
}

#endif
