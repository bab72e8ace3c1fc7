/* Products of bytes and of block-quantized weights in every instruction set, against their definitions. */
#include "test_cpu_support.h"

/* ---- Bytes ---- */

typedef struct byte_stack {
    operand elements, zeros;
    tn_matrices matrices;
    tn_zero_points zero_points;
} byte_stack;

/* There is a zero point for each of the `lines`, or one for all. */
static byte_stack random_bytes(int64_t items, int64_t rows, int64_t columns, int64_t lines)
{
    tn_dtype dtype = random_byte_dtype();
    byte_stack s = {random_operand(dtype, items * rows * columns), random_operand(dtype, items * lines + 1)};
    bool is_transposed = one_in(3), has_many_zeros = one_in(2);
    s.matrices = (tn_matrices){
        s.elements.data, dtype, is_transposed ? 1 : columns, is_transposed ? rows : 1, {rows * columns}};
    s.zero_points = (tn_zero_points){s.zeros.data, dtype, has_many_zeros, {has_many_zeros ? lines : 0}};
    if (one_in(2))
        set_element(&s.zeros, 0, dtype == TN_U8 ? 128 : 0);
    return s;
}

static double centred_at(const byte_stack *s, int64_t item, int64_t row, int64_t column, int64_t line)
{
    const tn_matrices *m = &s->matrices;
    return s->elements.values[item * m->batch_strides[0] + row * m->row_stride + column * m->column_stride] -
           s->zeros.values[item * s->zero_points.batch_strides[0] + line * s->zero_points.stride];
}

static void check_bytes(void **state, int64_t items, int64_t m, int64_t n, int64_t k, bool at_extremes)
{
    bool packs = items == 1 && !one_in(3);
    byte_stack a = random_bytes(items, m, k, m), b = random_bytes(items, k, n, n);
    for (int64_t i = 0; at_extremes && i < items * m * k; i++)
        set_element(&a.elements, i, a.elements.dtype == TN_U8 ? UINT8_MAX : INT8_MAX);
    for (int64_t i = 0; at_extremes && i < items * k * n; i++)
        set_element(&b.elements, i, b.elements.dtype == TN_U8 ? 0 : INT8_MIN);
    outcome o = new_outcome(items * m * n);
    o.is_integer = true;
    for (int64_t i = 0; i < o.count; i++) {
        int64_t item = i / (m * n), row = i / n % m, column = i % n;
        for (int64_t at = 0; at < k; at++)
            o.expected[i] += centred_at(&a, item, row, at, row) * centred_at(&b, item, at, column, column);
    }
    for (const tn_instruction_set *set = instruction_sets(); set->name; set++) {
        const tn_product_routines *routines = &set->dots->bytes;
        tn_team team = random_team(state);
        tn_gemm gemm = {
            1, {items}, m, n, k, a.matrices, b.matrices, .a_zero = a.zero_points, .b_zero = b.zero_points};
        void *packed = tn_allocate(routines->packed_matrix_bytes(&gemm));
        if (packs) {
            routines->pack_matrix(&gemm, packed, team.pool);
            gemm.packed_b = packed;
            gemm.b.data = NULL;
        }
        for (int round = 0; round < 2; round++) {
            spoil_scratch(&team);
            gemm.result = sink_into(&o);
            assert_true(routines->gemm(&gemm, &team));
            check_outcome(&o, set);
        }
        tn_free(packed);
        tn_scratch_free(&team.scratch);
    }
    free_outcome(&o);
    operand *operands[] = {&a.elements, &a.zeros, &b.elements, &b.zeros};
    for (int i = 0; i < TN_COUNT_OF(operands); i++)
        free_operand(operands[i]);
}

static void bytes_of_every_tile_size(void **state)
{
    for (int64_t m = 0; m <= 17; m++)
        for (int64_t n = m % 5; n <= 110; n += 13)
            check_bytes(state, one_in(4) ? 3 : 1, m, n, random_between(0, 70), false);
}

static void bytes_in_many_blocks(void **state)
{
    check_bytes(state, 1, 300, 150, 67, false);
    check_bytes(state, 1, 1, 1000, 515, false);
    check_bytes(state, 1, 30, 20, 9000, false);
}

static void the_greatest_bytes_do_not_saturate(void **state)
{
    for (int i = 0; i < 12; i++)
        check_bytes(state, 1, 7, 20, 1030, true);
}

/* ---- Blocks ---- */

static tn_packed_matrix pack_transposed(const tn_instruction_set *set, tn_team *team, const void *data,
                                        tn_dtype dtype, int64_t n, int64_t k)
{
    tn_gemm gemm = {.n = n, .k = k, .b = {data, dtype, 1, k}};
    void *packed = tn_allocate(set->heavy->floats.packed_matrix_bytes(&gemm));
    set->heavy->floats.pack_matrix(&gemm, packed, team->pool);
    return (tn_packed_matrix){packed, dtype};
}

/* Where `rounds`, each 16 elements are whole numbers of a step and reach 127 of them, so rounding loses
 * nothing.
 */
static operand random_rows(int64_t m, int64_t k, bool rounds)
{
    operand a = random_operand(random_dtype(), m * k);
    for (int64_t i = 0; rounds && i < m * k; i++) {
        double steps = i % k % 16 ? (double)random_between(-127, 127) : one_in(2) ? 127 : -127;
        set_element(&a, i, ldexp(steps, (int)(i / k + i % k / 32) % 5 - 8));
    }
    return a;
}

static void check_blocks(void **state, int64_t m, int64_t n, int64_t k, int bits, bool rounds)
{
    int64_t block_size = 16 << random_between(0, 3), blocks = tn_divide_up(k, block_size),
            row_bytes = blocks * block_size * bits / 8;
    bool has_zeros = one_in(2);
    operand a = random_rows(m, k, rounds), codes = random_operand(TN_U8, n * row_bytes);
    operand scales = random_operand(random_dtype(), n * blocks),
            zeros = random_operand(random_dtype(), n * blocks);
    if (one_in(8))
        set_element(&a, random_between(0, m * k - 1), NAN);
    for (int64_t i = 0; i < n * blocks; i++)
        set_element(&zeros, i, has_zeros ? (zeros.values[i] + 1) * (1 << (bits - 1)) : 1 << (bits - 1));
    outcome o = new_outcome(m * n);
    for (int64_t i = 0; i < o.count; i++) {
        for (int64_t at = 0; at < k; at++) {
            int code =
                (int)codes.values[i % n * row_bytes + at * bits / 8] >> at * bits % 8 & ((1 << bits) - 1);
            int64_t block = i % n * blocks + at / block_size;
            double factor = a.values[i / n * k + at] * scales.values[block];
            o.expected[i] += factor * (code - zeros.values[block]);
            o.tolerance[i] += fabs(factor) * (code + zeros.values[block]) * (double)(k + 4) * 0x1p-24;
        }
    }
    for (const tn_instruction_set *set = instruction_sets(); set->name; set++) {
        tn_team team = random_team(state);
        tn_block_gemm gemm = {m, n, k, blocks, block_size, bits, {a.data, a.dtype, k, 1}};
        gemm.words = pack_transposed(set, &team, codes.data, TN_F32, n, row_bytes / 4);
        gemm.scales = pack_transposed(set, &team, scales.data, scales.dtype, n, blocks);
        if (has_zeros)
            gemm.zero_points = pack_transposed(set, &team, zeros.data, zeros.dtype, n, blocks);
        for (int round = 0; round < 2; round++) {
            spoil_scratch(&team);
            gemm.result = sink_into(&o);
            assert_true((rounds ? set->dots->multiply_rounded : set->heavy->block_gemm)(&gemm, &team));
            check_outcome(&o, set);
        }
        tn_free((void *)gemm.words.data);
        tn_free((void *)gemm.scales.data);
        tn_free((void *)gemm.zero_points.data);
        tn_scratch_free(&team.scratch);
    }
    free_outcome(&o);
    operand *operands[] = {&a, &codes, &scales, &zeros};
    for (int i = 0; i < TN_COUNT_OF(operands); i++)
        free_operand(operands[i]);
}

static void blocks_of_every_width(void **state)
{
    for (int i = 0; i < 90; i++)
        check_blocks(state, one_in(2) ? random_between(1, 2) : random_between(3, 20), random_between(1, 70),
                     random_between(1, 300), 2 << i % 3, false);
    check_blocks(state, 1, 1700, 260, 4, false);
    check_blocks(state, 40, 300, 600, 4, false);
}

static void blocks_times_rounded_rows(void **state)
{
    for (int i = 0; i < 60; i++)
        check_blocks(state, one_in(3) ? 1 : random_between(2, 14), random_between(1, 70),
                     random_between(1, 300), 4, true);
    check_blocks(state, 1, 1700, 260, 4, true);
    check_blocks(state, 70, 100, 130, 4, true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_of_every_tile_size),           cmocka_unit_test(bytes_in_many_blocks),
        cmocka_unit_test(the_greatest_bytes_do_not_saturate), cmocka_unit_test(blocks_of_every_width),
        cmocka_unit_test(blocks_times_rounded_rows),
    };
    return cmocka_run_group_tests(tests, create_pools, free_pools);
}
