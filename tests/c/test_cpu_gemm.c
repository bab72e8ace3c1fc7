/* Matrix products in every instruction set, against a plain loop in double precision. */
#include "test_cpu_support.h"

typedef enum { ROW_MAJOR, COLUMN_MAJOR, ANY_LAYOUT } layout;

typedef struct stack {
    operand elements;
    int64_t origin; /* the index of element (0, 0) of the first matrix */
    tn_matrices matrices;
} stack;

/* Any layout includes gaps, reversed axes and broadcast ones. */
static stack random_stack(const tn_gemm *gemm, int64_t rows, int64_t columns, layout kind, bool is_single)
{
    stack s = {.matrices.dtype = random_dtype()};
    tn_matrices *m = &s.matrices;
    bool by_column = kind == COLUMN_MAJOR || (kind == ANY_LAYOUT && one_in(2));
    int64_t *strides[] = {by_column ? &m->row_stride : &m->column_stride,
                          by_column ? &m->column_stride : &m->row_stride, &m->batch_strides[1],
                          &m->batch_strides[0]};
    int64_t sizes[] = {by_column ? rows : columns, by_column ? columns : rows, gemm->batch[1],
                       gemm->batch[0]};
    int64_t extent = 1;
    for (int i = 0; i < (is_single || gemm->batch_rank == 0 ? 2 : 4); i++) {
        if (kind == ANY_LAYOUT && one_in(i < 2 ? 12 : 3))
            continue;
        int64_t stride = extent + (kind == ANY_LAYOUT && one_in(4) ? random_between(1, 2) : 0);
        int64_t length = stride * tn_max(sizes[i] - 1, 0);
        bool reversed = kind == ANY_LAYOUT && one_in(6);
        *strides[i] = reversed ? -stride : stride;
        s.origin += reversed ? length : 0;
        extent += length;
    }
    s.elements = random_operand(m->dtype, extent);
    m->data = s.elements.data + (size_t)s.origin * bytes_of(m->dtype);
    if (extent > 100 && one_in(6))
        set_element(&s.elements, random_between(0, extent - 1), one_in(2) ? NAN : INFINITY);
    return s;
}

static const double *first_value(const stack *s, const tn_gemm *gemm, int64_t item)
{
    const int64_t *strides = s->matrices.batch_strides;
    return s->elements.values + s->origin + item / gemm->batch[1] * strides[0] +
           item % gemm->batch[1] * strides[1];
}

static outcome multiply_plainly(const tn_gemm *gemm, const stack *a, const stack *b)
{
    outcome o = new_outcome(gemm->batch[0] * gemm->batch[1] * gemm->m * gemm->n);
    for (int64_t index = 0; index < o.count; index++) {
        int64_t item = index / (gemm->m * gemm->n);
        const double *row = first_value(a, gemm, item) + index / gemm->n % gemm->m * gemm->a.row_stride;
        const double *column = first_value(b, gemm, item) + index % gemm->n * gemm->b.column_stride;
        double sum = 0, magnitude = 0;
        for (int64_t i = 0; i < gemm->k; i++) {
            double term = row[i * gemm->a.column_stride] * column[i * gemm->b.row_stride];
            sum += term;
            magnitude += fabs(term);
        }
        o.expected[index] = sum;
        /* The bound for a float32 sum in any order. */
        o.tolerance[index] = magnitude * (double)(gemm->k + 1) * 0x1p-24;
    }
    return o;
}

static void check_gemm(void **state, tn_gemm gemm, layout a_layout, layout b_layout, bool packs)
{
    if (gemm.batch_rank == 0)
        gemm.batch[0] = gemm.batch[1] = 1;
    stack a = random_stack(&gemm, gemm.m, gemm.k, a_layout, false);
    stack b = random_stack(&gemm, gemm.k, gemm.n, b_layout, packs);
    gemm.a = a.matrices;
    gemm.b = b.matrices;
    outcome o = multiply_plainly(&gemm, &a, &b);
    for (const tn_instruction_set *set = base_sets(); set->name; set++) {
        tn_team team = random_team(state);
        tn_gemm run = gemm;
        void *packed = NULL;
        if (packs) {
            run.packed_b = packed = tn_allocate(set->heavy->floats.packed_matrix_bytes(&gemm));
            set->heavy->floats.pack_matrix(&(tn_gemm){.n = gemm.n, .k = gemm.k, .b = gemm.b}, packed,
                                           team.pool);
            run.b.data = NULL;
        }
        for (int round = 0; round < 2; round++) {
            spoil_scratch(&team);
            run.result = sink_into(&o);
            assert_true(set->heavy->floats.gemm(&run, &team));
            check_outcome(&o, set);
        }
        tn_free(packed);
        tn_scratch_free(&team.scratch);
    }
    free_outcome(&o);
    free_operand(&a.elements);
    free_operand(&b.elements);
}

static void every_tile_size(void **state)
{
    for (int64_t m = 1; m <= 17; m++)
        for (int64_t n = 1; n <= 53; n += 4)
            check_gemm(state, (tn_gemm){.m = m, .n = n + m % 4, .k = 37}, ROW_MAJOR, ROW_MAJOR, one_in(2));
}

static void empty_sizes(void **state)
{
    for (int zero = 0; zero < 8; zero++) {
        int64_t sizes[] = {2, 9, 20, 5};
        sizes[zero % 4] = 0;
        tn_gemm gemm = {.batch_rank = 2, .batch = {sizes[0], 3}, .m = sizes[1], .n = sizes[2], .k = sizes[3]};
        check_gemm(state, gemm, ROW_MAJOR, ROW_MAJOR, zero >= 4);
    }
}

static void strided_and_broadcast_stacks(void **state)
{
    for (int i = 0; i < 250; i++) {
        tn_gemm gemm = {.batch_rank = 2};
        gemm.batch[0] = random_between(1, 2);
        gemm.batch[1] = random_between(1, 3);
        gemm.m = random_between(1, one_in(2) ? 3 : 30);
        gemm.n = random_between(1, 70);
        gemm.k = random_between(1, 70);
        check_gemm(state, gemm, ANY_LAYOUT, ANY_LAYOUT, one_in(3));
    }
}

static void several_blocks_and_steps(void **state)
{
    static const int64_t sizes[][3] = {{1, 1700, 130}, {3, 100, 1100}, {67, 50, 601}, {270, 49, 70},
                                       {19, 530, 290}, {300, 1, 300},  {40, 196, 520}};
    for (int i = 0; i < TN_COUNT_OF(sizes); i++)
        for (int variant = 0; variant < 4; variant++)
            check_gemm(state, (tn_gemm){.m = sizes[i][0], .n = sizes[i][1], .k = sizes[i][2]},
                       one_in(3) ? COLUMN_MAJOR : ROW_MAJOR, variant % 2 ? COLUMN_MAJOR : ROW_MAJOR,
                       variant / 2);
}

static void large_and_not_packed(void **state)
{
    static const int64_t sizes[][3] = {{64, 192, 64}, {97, 208, 601}, {150, 203, 67},
                                       {70, 600, 70}, {65, 72, 1024}, {1200, 67, 260}};
    for (int i = 0; i < TN_COUNT_OF(sizes); i++)
        for (int variant = 0; variant < 4; variant++)
            check_gemm(state, (tn_gemm){.m = sizes[i][0], .n = sizes[i][1], .k = sizes[i][2]},
                       variant / 2 ? COLUMN_MAJOR : ROW_MAJOR, variant % 2 ? COLUMN_MAJOR : ROW_MAJOR, false);
    for (int i = 0; i < 16; i++) {
        tn_gemm gemm = {.batch_rank = 2, .batch = {1, 2}};
        gemm.m = random_between(64, 120);
        gemm.n = random_between(192, 210);
        gemm.k = random_between(64, 90);
        check_gemm(state, gemm, ANY_LAYOUT, ANY_LAYOUT, false);
    }
}

static void tall_and_packed(void **state)
{
    static const int64_t sizes[][3] = {{390, 5, 3}, {401, 24, 72}, {500, 830, 17}, {385, 130, 570}};
    for (int i = 0; i < 2 * TN_COUNT_OF(sizes); i++)
        check_gemm(state, (tn_gemm){.m = sizes[i / 2][0], .n = sizes[i / 2][1], .k = sizes[i / 2][2]},
                   i % 2 ? ANY_LAYOUT : ROW_MAJOR, ROW_MAJOR, true);
}

static void pairs_of_bfloat16(void **state)
{
    for (int i = 0; i < 12; i++) {
        tn_gemm gemm = {.batch = {1, 1},
                        .m = random_between(8, 150),
                        .n = random_between(1, 200),
                        .k = 2 * random_between(1, 200)};
        stack a = {random_operand(TN_BF16, gemm.m * gemm.k)}, b = {random_operand(TN_BF16, gemm.k * gemm.n)};
        gemm.a = a.matrices = (tn_matrices){a.elements.data, TN_BF16, gemm.k, 1};
        gemm.b = b.matrices = (tn_matrices){b.elements.data, TN_BF16, gemm.n, 1};
        outcome o = multiply_plainly(&gemm, &a, &b);
        for (const tn_instruction_set *set = instruction_sets(); set->name; set++) {
            tn_team team = random_team(state);
            void *packed = tn_allocate(set->heavy->floats.packed_matrix_bytes(&gemm));
            set->heavy->floats.pack_matrix(&gemm, packed, team.pool);
            gemm.packed_b = packed;
            gemm.result = sink_into(&o);
            assert_true(tn_suits_bf16_pairs(&gemm));
            assert_true((set->dots->multiply_bf16 ? set->dots->multiply_bf16
                                                  : set->heavy->floats.gemm)(&gemm, &team));
            check_outcome(&o, set);
            tn_free(packed);
            tn_scratch_free(&team.scratch);
        }
        free_outcome(&o);
        free_operand(&a.elements);
        free_operand(&b.elements);
    }
}

static void reports_lack_of_memory(void **state)
{
    float one = 1, result = 0;
    tn_gemm gemm = {.m = 1, .n = 1, .k = 1, .a = {&one, TN_F32}, .b = {&one, TN_F32}, .result.data = &result};
    for (const tn_instruction_set *set = base_sets(); set->name; set++) {
        tn_team team = random_team(state);
        tn_set_allocation_gate(refuse_allocation);
        bool succeeded = set->heavy->floats.gemm(&gemm, &team);
        tn_set_allocation_gate(NULL);
        assert_false(succeeded);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_tile_size),
        cmocka_unit_test(empty_sizes),
        cmocka_unit_test(strided_and_broadcast_stacks),
        cmocka_unit_test(several_blocks_and_steps),
        cmocka_unit_test(large_and_not_packed),
        cmocka_unit_test(tall_and_packed),
        cmocka_unit_test(pairs_of_bfloat16),
        cmocka_unit_test(reports_lack_of_memory),
    };
    return cmocka_run_group_tests(tests, create_pools, free_pools);
}
