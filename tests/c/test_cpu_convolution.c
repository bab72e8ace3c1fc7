/* Convolution in every instruction set, against its definition in double precision. */
#include "test_cpu_support.h"

static int64_t volume(const int64_t *sizes)
{
    return sizes[0] * sizes[1] * sizes[2];
}

/* The input pixel that `tap` reads for output `pixel`, or -1 in the padding. */
static int64_t pixel_under(const tn_convolution *c, int64_t pixel, int64_t tap)
{
    int64_t index = 0, stride = 1;
    for (int axis = 2; axis >= 0; axis--) {
        int64_t at = pixel % c->out[axis] * c->strides[axis] + tap % c->kernel[axis] * c->dilations[axis] -
                     c->padding[axis];
        if (at < 0 || at >= c->in[axis])
            return -1;
        index += at * stride;
        stride *= c->in[axis];
        pixel /= c->out[axis];
        tap /= c->kernel[axis];
    }
    return index;
}

static outcome convolve_plainly(const tn_convolution *c, const double *input, const double *filter)
{
    int64_t pixels = volume(c->out), taps = volume(c->kernel), members = c->in_channels / c->groups;
    outcome o = new_outcome(c->batch * pixels * c->out_channels);
    o.is_integer = !tn_is_float(c->dtype);
    double input_zero = o.is_integer ? tn_zero_point_at(&c->input_zero, 0) : 0;
    double error = o.is_integer ? 0 : (double)(members * taps + 1) * 0x1p-24;
    for (int64_t i = 0; i < c->batch * pixels * taps; i++) {
        int64_t pixel = i / taps, tap = i % taps, under = pixel_under(c, pixel % pixels, tap);
        for (int64_t out = 0; under >= 0 && out < c->out_channels; out++) {
            const double *x = input + (pixel / pixels * volume(c->in) + under) * c->in_channels +
                              out / (c->out_channels / c->groups) * members;
            const double *w = filter + (out * taps + tap) * members;
            double filter_zero = o.is_integer ? tn_zero_point_at(&c->filter_zero, out) : 0;
            for (int64_t member = 0; member < members; member++) {
                double term = (x[member] - input_zero) * (w[member] - filter_zero);
                o.expected[pixel * c->out_channels + out] += term;
                o.tolerance[pixel * c->out_channels + out] += fabs(term) * error;
            }
        }
    }
    return o;
}

static void check_convolution(void **state, tn_convolution c)
{
    bool of_bytes = !c.winograd_tile && one_in(3);
    c.dtype = of_bytes ? random_byte_dtype() : c.winograd_tile ? TN_F32 : random_dtype();
    c.filter_dtype = of_bytes ? random_byte_dtype() : c.dtype;
    int64_t input_count = c.batch * c.in_channels * volume(c.in);
    operand input = random_operand(c.dtype, input_count), zeros = random_operand(TN_U8, c.out_channels + 1);
    operand filter =
        random_operand(c.filter_dtype, c.out_channels * c.in_channels / c.groups * volume(c.kernel));
    if (input_count > 100 && !of_bytes && !c.winograd_tile && one_in(4))
        set_element(&input, random_between(0, input_count - 1), one_in(2) ? NAN : -INFINITY);
    c.input = input.data;
    c.filter = filter.data;
    c.input_zero = (tn_zero_points){zeros.data + c.out_channels, c.dtype};
    c.filter_zero = (tn_zero_points){zeros.data, c.filter_dtype, one_in(2)};
    outcome o = convolve_plainly(&c, input.values, filter.values);
    for (const tn_instruction_set *set = of_bytes ? instruction_sets() : base_sets(); set->name; set++) {
        const tn_product_routines *routines = of_bytes ? &set->dots->bytes : &set->heavy->floats;
        tn_team team = random_team(state);
        void *packed = tn_allocate(routines->packed_filter_bytes(&c));
        routines->pack_filter(&c, packed, team.pool);
        for (int round = 0; round < 2; round++) {
            bool packs = round && !(of_bytes && tn_is_depthwise(&c));
            tn_convolution run = c;
            run.filter = packs ? NULL : c.filter;
            run.packed_filter = packs ? packed : NULL;
            run.result = sink_into(&o);
            spoil_scratch(&team);
            assert_true(routines->convolve(&run, &team));
            check_outcome(&o, set);
        }
        tn_free(packed);
        tn_scratch_free(&team.scratch);
    }
    free_outcome(&o);
    free_operand(&input);
    free_operand(&filter);
    free_operand(&zeros);
}

typedef struct axis_shape {
    int64_t size, kernel, stride, dilation, before, after;
} axis_shape;

static void set_axis(tn_convolution *c, int axis, axis_shape shape)
{
    int64_t slack = shape.size + shape.before + shape.after - (shape.kernel - 1) * shape.dilation - 1;
    c->in[axis] = shape.size;
    c->kernel[axis] = shape.kernel;
    c->strides[axis] = shape.stride;
    c->dilations[axis] = shape.dilation;
    c->padding[axis] = shape.before;
    c->out[axis] = slack < 0 ? 0 : slack / shape.stride + 1;
}

static tn_convolution square(int64_t groups, int64_t in, int64_t out, int64_t size, int64_t kernel,
                             int64_t stride)
{
    tn_convolution c = {.batch = 1, .groups = groups, .in_channels = in, .out_channels = out};
    set_axis(&c, 0, (axis_shape){1, 1, 1, 1});
    for (int axis = 1; axis < 3; axis++)
        set_axis(&c, axis, (axis_shape){size, kernel, stride, 1, kernel / 2, kernel / 2});
    return c;
}

static void randomise_axes(tn_convolution *c, int rank)
{
    for (int axis = 0; axis < 3; axis++) {
        axis_shape shape = {1, 1, 1, 1};
        if (axis >= 3 - rank) {
            shape.size = random_between(1, rank == 1 ? 300 : rank == 3 ? 6 : axis == 1 ? 12 : 40);
            shape.kernel = random_between(1, rank == 3 ? 3 : 5);
            shape.stride = one_in(2) ? 1 : one_in(3) ? random_between(3, 5) : 2;
            shape.dilation = one_in(4) ? random_between(2, 3) : 1;
            shape.before = one_in(3) ? random_between(0, 6) : shape.kernel / 2;
            shape.after = one_in(3) ? random_between(0, 6) : shape.kernel / 2;
        }
        set_axis(c, axis, shape);
    }
}

static void random_geometries(void **state)
{
    for (int i = 0; i < 200; i++) {
        tn_convolution c = {.batch = random_between(1, 2)};
        c.groups = one_in(3) ? random_between(2, 3) : 1;
        c.in_channels = c.groups * random_between(1, 6);
        c.out_channels = c.groups * random_between(1, 11);
        randomise_axes(&c, i % 5 == 0 ? 1 : i % 5 == 1 ? 3 : 2);
        check_convolution(state, c);
    }
}

static void random_depthwise_geometries(void **state)
{
    for (int i = 0; i < 200; i++) {
        tn_convolution c = {.batch = random_between(1, 2)};
        c.in_channels = c.groups = random_between(1, one_in(12) ? 210 : 20);
        c.out_channels = c.groups * (one_in(4) ? random_between(2, 4) : 1);
        c.in_channels *= c.groups <= 20 && one_in(4) ? random_between(2, 8) : 1;
        randomise_axes(&c, i % 5 == 0 ? 1 : i % 5 == 1 ? 3 : 2);
        check_convolution(state, c);
    }
}

static void layers_of_image_models(void **state)
{
    /* groups, in channels, out channels, size, kernel, stride */
    static const int64_t layers[][6] = {
        {1, 3, 16, 64, 7, 2},   {1, 70, 40, 7, 3, 1},   {1, 64, 20, 14, 3, 1},  {1, 40, 24, 28, 3, 2},
        {1, 300, 270, 7, 1, 1}, {1, 16, 24, 56, 1, 1},  {1, 32, 40, 14, 1, 2},  {1, 600, 50, 1, 1, 1},
        {2, 80, 18, 9, 3, 1},   {1, 3, 20, 48, 16, 16}, {5, 5, 5, 112, 3, 1},   {6, 6, 6, 112, 3, 2},
        {90, 90, 90, 7, 5, 1},  {50, 50, 50, 14, 5, 2}, {20, 20, 20, 28, 5, 1}, {2, 2, 4, 20, 25, 1},
    };
    for (int i = 0; i < TN_COUNT_OF(layers); i++) {
        const int64_t *l = layers[i];
        check_convolution(state, square(l[0], l[1], l[2], l[3], l[4], l[5]));
    }
}

static void winograd(void **state)
{
    for (int i = 0; i < 40; i++) {
        int64_t longest = i < 4 ? 44 : 13;
        tn_convolution c =
            square(1, random_between(16, i < 4 ? 18 : 40), random_between(1, i < 4 ? 20 : 110), 1, 3, 1);
        c.batch = random_between(1, 2);
        c.winograd_tile = i % 2 ? 2 : 4;
        for (int axis = 1; axis < 3; axis++)
            set_axis(&c, axis,
                     (axis_shape){random_between(longest / 2 - 3, longest), 3, 1, 1, random_between(0, 1),
                                  random_between(0, 1)});
        check_convolution(state, c);
    }
}

static void empty_sizes(void **state)
{
    check_convolution(state, square(1, 0, 4, 5, 3, 1));
    check_convolution(state, square(1, 4, 0, 5, 3, 1));
    check_convolution(state, square(1, 4, 4, 0, 3, 1));
    for (int64_t groups = 1; groups <= 2; groups++) {
        tn_convolution only_padding = square(groups, 2, 2, 5, 3, 1), no_images = only_padding;
        set_axis(&only_padding, 2, (axis_shape){0, 3, 1, 1, 2, 2});
        no_images.batch = 0;
        check_convolution(state, only_padding);
        check_convolution(state, no_images);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_geometries),
        cmocka_unit_test(random_depthwise_geometries),
        cmocka_unit_test(layers_of_image_models),
        cmocka_unit_test(winograd),
        cmocka_unit_test(empty_sizes),
    };
    return cmocka_run_group_tests(tests, create_pools, free_pools);
}
