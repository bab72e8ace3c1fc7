/* Attention's gradient in float32 arithmetic, for any type, head size, alignment and GPU. */
#include "attention.cuh"
#include "attention_gradient.cuh"
#include "squares.cuh"

template <class Rows>
DEVICE void do_task(const parameters &p, const task &t, Rows rows, square &left, square &right)
{
    const auto tiles = streamed_tiles(p, t);
    const side held = side_of<true>(p, t), streamed = side_of<false>(p, t);
    weighted_sums<KEY_SIZE> of_slopes;
    weighted_sums<VALUE_SIZE> of_weights;

    for (i32 n = 0; n < tiles.count; n++) {
        const listed_tile tile = tiles[n];
        const query_statistics *known = &statistics_at(p, t, tile.first);
        const global_tile for_scores(streamed.of_scores, t.batch, streamed.head, tile.first, streamed.end);
        const global_tile for_slopes(streamed.of_slopes, t.batch, streamed.head, tile.first, streamed.end);
        f32 scores[layout::COUNT] = {}, slopes[layout::COUNT] = {};
        multiply_tiles<KEY_SIZE>(scores, {held.of_scores, t.batch, held.head, t.first, held.end}, for_scores,
                                 left, right);
        rows.weigh(p, t, tile, known, scores);
        if constexpr (NEEDS_SLOPES)
            multiply_tiles<VALUE_SIZE>(slopes, {held.of_slopes, t.batch, held.head, t.first, held.end},
                                       for_slopes, left, right);
        rows.differentiate(p, t, tile, known, scores, slopes);
        if constexpr (GIVES_Q)
            of_slopes.shrink(rows.softmax.shrink);
        if constexpr (NEEDS_SLOPES)
            of_slopes.add(slopes, for_scores, left, right);
        if constexpr (GIVES_V)
            of_weights.add(scores, for_slopes, left, right);
    }
    if constexpr (NEEDS_SLOPES)
        of_slopes.write(gradient_of_scores_operand(p), t, [&](int row) { return rows.finish(p, t, row); });
    if constexpr (GIVES_V)
        of_weights.write(gradient_of_values(p), t, [&](int) { return for_values(p); });
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    KERNEL(const __grid_constant__ parameters p)
{
    __shared__ square left, right;
    const task t = task_at<GIVES_Q>(p, blockIdx.x);
    do_task(p, t, start_rows<layout, 1>(p, t), left, right);
}
