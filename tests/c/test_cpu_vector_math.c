/* The vector functions in every instruction set, against the C library in double precision. */
#include <float.h>

#include "ir/random.h"
#include "test_cpu_support.h"

/* Every this many bit patterns are tried. Building with 1 tries every float, which takes a long while. */
#ifndef PATTERN_STEP
#define PATTERN_STEP 9973
#endif

#define BATCH 4099

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static const struct function {
    const char *name;
    size_t offset;
    double (*exact)(double);
} functions[] = {
#define FUNCTION(name) {#name, offsetof(tn_vector_math, name), name},
    FUNCTION(exp) FUNCTION(log) FUNCTION(tanh) FUNCTION(erf) FUNCTION(sigmoid) FUNCTION(sin) FUNCTION(cos)};

static tn_vector_function *function_in(const tn_instruction_set *set, const struct function *function)
{
    return *(tn_vector_function *const *)((const char *)set->blocks->math + function->offset);
}

static float float_with_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static bool is_close(float actual, double exact)
{
    if (isnan(exact))
        return isnan(actual);
    if (isinf((float)exact) || exact == 0)
        return actual == (float)exact && !signbit(actual) == !signbit(exact);
    return fabs(actual - exact) <= 3 * ldexp(1, (int)tn_max(ilogb(exact), -126) - 23);
}

static void check_functions(const float *in, int count)
{
    static double exact[BATCH];
    static float out[BATCH];
    for (const struct function *f = functions; f < functions + TN_COUNT_OF(functions); f++) {
        for (int i = 0; i < count; i++)
            exact[i] = f->exact(in[i]);
        for (const tn_instruction_set *set = base_sets(); set->name; set++) {
            function_in(set, f)(out, in, count);
            for (int i = 0; i < count; i++)
                if (!is_close(out[i], exact[i]))
                    fail_msg("%s: %s(%a) is %a, not %a", set->name, f->name, in[i], out[i], exact[i]);
        }
    }
}

static void functions_over_all_magnitudes(void **state)
{
    (void)state;
    float in[BATCH];
    for (uint64_t bits = 0; bits <= UINT32_MAX;) {
        for (int i = 0; i < BATCH; i++, bits += PATTERN_STEP)
            in[i] = float_with_bits((uint32_t)bits);
        check_functions(in, BATCH);
    }
}

static void functions_at_hard_arguments(void **state)
{
    (void)state;
    static const float special[] = {0,         INFINITY,  NAN,   FLT_MAX, FLT_MIN, FLT_TRUE_MIN, 1,
                                    88.72283f, 88.72284f, 87.4f, 103.9f,  104.1f,  0x1p20f,      1e30f};
    float in[BATCH];
    for (int i = 0; i < 2 * TN_COUNT_OF(special); i++)
        in[i] = i % 2 ? -special[i / 2] : special[i / 2];
    check_functions(in, 2 * TN_COUNT_OF(special));
    for (int i = 0; i < BATCH; i++)
        in[i] = (float)(M_PI_2 * (i < 1000 ? i : (double)random_between(0, 1 << 20)));
    check_functions(in, BATCH);
}

/* Models rely on these: a gate that is fully open, and a logarithm that is truncated to a bucket. */
static void exact_results(void **state)
{
    (void)state;
    for (const tn_instruction_set *set = base_sets(); set->name; set++) {
        for (int exponent = -149; exponent <= 127; exponent++) {
            float x = ldexpf(1, exponent), y;
            set->blocks->math->log(&y, &x, 1);
            assert_true(y == (float)log(x));
            if (x < 32)
                continue;
            tn_vector_function *saturating[] = {set->blocks->math->tanh, set->blocks->math->erf,
                                                set->blocks->math->sigmoid};
            for (int i = 0; i < TN_COUNT_OF(saturating); i++) {
                saturating[i](&y, &x, 1);
                assert_true(y == 1);
            }
        }
        float zero = 0, y;
        set->blocks->math->exp(&y, &zero, 1);
        assert_true(y == 1);
        set->blocks->math->cos(&y, &zero, 1);
        assert_true(y == 1);
    }
}

static void results_do_not_depend_on_position(void **state)
{
    (void)state;
    enum { COUNT = 41 };
    float in[COUNT], whole[COUNT], part[COUNT];
    for (int i = 0; i < COUNT; i++)
        in[i] = i == 20 ? 1e20f : (float)fabs(5 * random_real());
    for (const tn_instruction_set *set = base_sets(); set->name; set++) {
        for (const struct function *f = functions; f < functions + TN_COUNT_OF(functions); f++) {
            function_in(set, f)(whole, in, COUNT);
            for (int count = 0; count < COUNT - 1; count++) {
                memcpy(part, in, sizeof in);
                function_in(set, f)(part + 1, part + 1, count);
                assert_memory_equal(part + 1, whole + 1, (size_t)count * sizeof(float));
                assert_true(part[0] == in[0] && part[count + 1] == in[count + 1]);
            }
        }
    }
}

static void assert_same(double actual, double expected)
{
    if (isnan(expected) ? !isnan(actual) : actual != expected || !signbit(actual) != !signbit(expected))
        fail_msg("%a is not %a", actual, expected);
}

/* Every 16-bit value, and the floats at and around the ties between neighbours. */
static void check_conversions(tn_dtype dtype, void (*widen)(float *, const void *, int64_t),
                              void (*narrow)(void *, const float *, int64_t))
{
    enum { COUNT = (1 << 16) + 3 };
    static char storage[1 + 2 * COUNT];
    static float wide[COUNT], probes[COUNT];
    char *halves = storage + 1;
    for (size_t i = 0; i < COUNT; i++)
        memcpy(halves + 2 * i, &(uint16_t){(uint16_t)i}, 2);
    widen(wide, halves, COUNT);
    for (int i = 0; i < COUNT; i++)
        assert_same(wide[i], tn_scalar_load(dtype, halves, i).real);

    uint32_t half_place = dtype == TN_F16 ? 1 << 12 : 1 << 15;
    for (int variant = 0; variant < 6; variant++) {
        for (int i = 0; i < COUNT; i++) {
            uint32_t bits;
            memcpy(&bits, &wide[i], sizeof bits);
            probes[i] = variant < 3    ? float_with_bits(bits + half_place + (uint32_t)variant - 1)
                        : variant == 3 ? wide[i] / 2 + wide[(i + 1) % COUNT] / 2
                        : variant == 4 ? wide[i]
                                       : float_with_bits((uint32_t)random_bits());
        }
        narrow(halves, probes, COUNT);
        for (int i = 0; i < COUNT; i++) {
            uint16_t expected;
            tn_scalar_store(dtype, &expected, 0, (tn_scalar){.real = probes[i]});
            assert_same(tn_scalar_load(dtype, halves, i).real, tn_scalar_load(dtype, &expected, 0).real);
        }
    }
}

static void conversions(void **state)
{
    (void)state;
    for (const tn_instruction_set *set = base_sets(); set->name; set++) {
        check_conversions(TN_F16, set->blocks->math->widen_f16, set->blocks->math->narrow_f16);
        check_conversions(TN_BF16, set->blocks->math->widen_bf16, set->blocks->math->narrow_bf16);
    }
}

static void reductions(void **state)
{
    (void)state;
    for (int64_t count = 0; count < 20000; count = count < 150 ? count + 1 : count * 3) {
        float *in = malloc((size_t)tn_max(count, 1) * sizeof *in);
        double sum = 0, max = -INFINITY, min = INFINITY, offset = count % 2 ? 100 : -100;
        for (int64_t i = 0; i < count; i++) {
            /* Small whole numbers, whose sum is exact in any order. */
            in[i] = (float)(offset + (double)random_between(-99, 99));
            sum += in[i];
            max = fmax(max, in[i]);
            min = fmin(min, in[i]);
        }
        for (int with_nan = 0; with_nan <= (count > 0); with_nan++) {
            if (with_nan)
                sum = max = min = in[random_between(0, count - 1)] = NAN;
            for (const tn_instruction_set *set = base_sets(); set->name; set++) {
                assert_same(set->blocks->math->sum(in, count), sum);
                assert_same(set->blocks->math->max(in, count), max);
                assert_same(set->blocks->math->min(in, count), min);
            }
        }
        free(in);
    }
}

static void sums_of_exponentials(void **state)
{
    (void)state;
    enum { LONGEST = 150 };
    for (int count = 0; count <= LONGEST; count++) {
        float in[LONGEST], out[LONGEST + 1], shift = 1000;
        for (int i = 0; i < count; i++)
            in[i] = one_in(40) ? -INFINITY : shift - (float)fabs(random_real()) * (one_in(40) ? 80.0f : 8.0f);
        for (const tn_instruction_set *set = base_sets(); set->name; set++) {
            out[count] = -1;
            double sum = set->blocks->math->sum_exponentials(out, in, shift, 0, count), expected_sum = 0;
            for (int i = 0; i < count; i++) {
                double expected = exp((double)in[i] - shift);
                assert_true(fabs(out[i] - expected) <= 0x3p-23 * expected);
                expected_sum += expected;
            }
            assert_true(fabs(sum - expected_sum) <= 0x1p-20 * expected_sum);
            assert_true(out[count] == -1);
        }
    }
}

static void random_numbers(void **state)
{
    (void)state;
    for (int64_t count = 0; count < 70; count++) {
        uint64_t key = random_bits() << 24 ^ random_bits(),
                 *counters = malloc((size_t)tn_max(count, 1) * sizeof key);
        for (int64_t i = 0; i < count; i++)
            counters[i] = random_bits() << 24 ^ random_bits();
        for (const tn_instruction_set *set = base_sets(); set->name; set++) {
            float out[71];
            out[count] = -1;
            set->blocks->math->random(out, counters, key, count);
            for (int64_t i = 0; i < count; i++)
                assert_true(out[i] == tn_random(counters[i], key));
            assert_true(out[count] == -1);
        }
        free(counters);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(functions_over_all_magnitudes),
        cmocka_unit_test(functions_at_hard_arguments),
        cmocka_unit_test(exact_results),
        cmocka_unit_test(results_do_not_depend_on_position),
        cmocka_unit_test(conversions),
        cmocka_unit_test(reductions),
        cmocka_unit_test(sums_of_exponentials),
        cmocka_unit_test(random_numbers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
