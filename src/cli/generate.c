/* Makes up inputs that real models accept. An integer is usually an index, and only its name tells what
 * range is safe. */
#include <math.h>

#include "cli.h"

/* Token ids stay below this, so that even a toy vocabulary has them. */
#define TOKEN_ID_LIMIT 10

typedef enum filling { ZEROS, ONES, POSITIONS, TOKEN_IDS, BITS, PIXELS, REALS } filling;

static filling choose_filling(const tenon_value_info *input, const cli_axes *axes)
{
    const char *name = input->name;
    if (cli_mentions(name, "mask"))
        return ONES;
    if (cli_is_float(input->dtype))
        return REALS;
    if (input->dtype == TENON_BOOL)
        return !cli_mentions(name, "use_cache") ? BITS : axes->past_length ? ONES : ZEROS;
    if (cli_mentions(name, "type") || cli_mentions(name, "segment"))
        return ZEROS;
    if (cli_mentions(name, "position"))
        return POSITIONS;
    if (cli_mentions(name, "ids") || cli_mentions(name, "token"))
        return TOKEN_IDS;
    if (input->dtype == TENON_UINT8)
        return PIXELS;
    /* A single integer tends to be a count or a step, and many to be labels or indices. */
    return input->rank == 0 ? ONES : BITS;
}

/* A number in [0, 1): the high bits of a linear congruential generator, mixed with the low. */
static double next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    uint64_t mixed = (*state ^ (*state >> 32)) * 0x9e3779b97f4a7c15u;
    return ldexp((double)(mixed >> 40), -24);
}

static double next_element(filling fill, int64_t position, uint64_t *state)
{
    switch (fill) {
    case ZEROS: return 0;
    case ONES: return 1;
    case POSITIONS: return (double)position;
    case TOKEN_IDS: return floor(next_random(state) * TOKEN_ID_LIMIT);
    case BITS: return floor(next_random(state) * 2);
    case PIXELS: return floor(next_random(state) * 256);
    default: return next_random(state) * 2 - 1;
    }
}

tenon_tensor cli_generate_input(const tenon_value_info *input, const cli_axes *axes, uint64_t seed)
{
    size_t element_size = tenon_dtype_size(input->dtype);
    if (input->container)
        cli_fail(TENON_INVALID_ARGUMENT,
                 "cannot generate input \"%s\", since it is a %s; give it as %s=FILE.pb", input->name,
                 tenon_dtype_name(input->container), input->name);
    if (input->rank < 0 || element_size == 0)
        cli_fail(TENON_INVALID_ARGUMENT, "cannot generate input \"%s\", since %s; give it as %s=FILE.npy",
                 input->name,
                 element_size ? "the model does not declare its rank"
                              : cli_format("its element type is %s", tenon_dtype_name(input->dtype)),
                 input->name);
    int64_t *shape = CLI_NEW(int64_t, (size_t)input->rank);
    for (int axis = 0; axis < input->rank; axis++)
        shape[axis] = cli_axis_size(axes, input, axis);
    int64_t count = cli_element_count(input->rank, shape), row = input->rank ? shape[input->rank - 1] : 1;
    tenon_tensor tensor = {input->name, input->dtype, input->rank, shape};
    tensor.data = cli_allocate((size_t)count, element_size);

    filling fill = choose_filling(input, axes);
    /* The cap keeps positions in range of the arithmetic; a cache that long fails by its own size. */
    int64_t first_position = axes->past_length < INT32_MAX ? axes->past_length : INT32_MAX;
    for (int64_t i = 0; i < count; i++)
        cli_set_element(&tensor, i, next_element(fill, first_position + i % row, &seed));
    return tensor;
}
