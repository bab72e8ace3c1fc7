/* Writes out some columns of quantized weights as `element`, for cuBLASLt. A thread writes 16 bytes at a
 * time. Unless IS_ALIGNED, the codes may start at any address. */
#include "block_codes.cuh"

constexpr u32 LANES = 16 / sizeof(element), CODE_BYTES = LANES * BITS / 8, RUN = 4;

struct arguments {
    quantized_weights weights;
    element *result;
    i64 pack_count;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const arguments *block)
{
    const arguments given = take_arguments(block);
    const count_t count = given.pack_count, stride = (count_t)gridDim.x * THREADS * RUN;
#pragma unroll 1
    for (count_t first = (count_t)blockIdx.x * THREADS * RUN + threadIdx.x; first < count; first += stride) {
        pack<u8, CODE_BYTES> codes[RUN];
        block_parameters shared[RUN];
        UNROLLED_FOR (u32 i = 0; i < RUN; i++) {
            count_t place = min(first + i * THREADS, count - 1);
            codes[i] = load_pack < CODE_BYTES,
            IS_ALIGNED ? WHOLE_LAST : BY_LANE > (given.weights.codes + (u64)place * CODE_BYTES);
            shared[i].fetch(given.weights, place / (BLOCK / LANES));
        }
        UNROLLED_FOR (u32 i = 0; i < RUN; i++) {
            f32 values[LANES];
            UNROLLED_FOR (u32 lane = 0; lane < LANES; lane++)
                values[lane] = centred_code(codes[i].words, lane, shared[i].zero_point()) * MAGNIFICATION *
                               shared[i].scale[0];
            if (first + i * THREADS < count)
                store_pack<WHOLE>(given.result + (u64)(first + i * THREADS) * LANES, values);
        }
    }
}
