/* The CPU's heavy routines: matrix products, convolution and attention, on plain pointers and sizes.
 *
 * Operands are float32, float16 or bfloat16; products and sums are float32. Or they are bytes, whose
 * sums are int32, in tiles and results too. Strides count elements and may
 * be zero or negative. Operands may lie at any byte address, as weights do in a mapped file, and nothing
 * outside them is read. Any size may be 0. For one thread count, a result's bits do not depend on which
 * worker took which task. A routine that returns false has run out of memory. */
#ifndef TN_DEVICE_CPU_HEAVY_H
#define TN_DEVICE_CPU_HEAVY_H

#include "base/dtype.h"
#include "device/cpu/team.h"

/* A finished rectangle of a result. Its element (row, column) is at values[row * stride + column], and
 * is element first + row * pitch + column of the dense result. */
typedef struct tn_tile {
    const float *values;
    int64_t stride;
    int64_t first;
    int64_t pitch;
    int64_t rows;
    int64_t columns;
} tn_tile;

/* The commonest epilogues, which are simple enough to apply in registers. All the arrays are float32, and
 * each part is optional. With x = sum + bias + residual, the result is x clamped; or if it gates, as
 * HardSwish does, x times slope · x + offset clamped. */
typedef struct tn_plain_finish {
    char *out; /* NULL if the epilogue is of another form */
    const char *bias, *residual;
    int64_t bias_count; /* the bias repeats after this many elements */
    bool has_floor, has_ceiling, gates;
    float floor, ceiling, slope, offset;
} tn_plain_finish;

#define TN_MAX_SINK_ARRAYS 6

/* Where a dense result goes: into `data` if `finish` is NULL. Otherwise each element is handed to
 * `finish` exactly once, in tiles that are still in cache. A call costs about 100 ns and a row 10 ns. */
typedef struct tn_sink {
    float *data;
    void (*finish)(void *closure, const tn_tile *tile, int worker);
    void *closure;

    /* Arrays in the order of the result that `finish` reads or writes, which a routine may fetch early. */
    int array_count;
    struct {
        const void *data;
        int64_t element_size;
        bool is_written;
    } arrays[TN_MAX_SINK_ARRAYS];

    /* A routine may apply this to any elements itself, in place of handing them over. */
    tn_plain_finish plain;
} tn_sink;

/* A stack of matrices. */
typedef struct tn_matrices {
    const void *data;
    tn_dtype dtype;
    int64_t row_stride;
    int64_t column_stride;
    int64_t batch_strides[TN_MAX_RANK];
} tn_matrices;

/* The zero points of an operand of bytes: one for each row, or column, or filter. */
typedef struct tn_zero_points {
    const void *data;
    tn_dtype dtype;
    int64_t stride;
    int64_t batch_strides[TN_MAX_RANK];
} tn_zero_points;

static inline int tn_byte_at(tn_dtype dtype, const void *bytes, int64_t index)
{
    return dtype == TN_I8 ? ((const int8_t *)bytes)[index] : ((const uint8_t *)bytes)[index];
}

static inline int tn_zero_point_at(const tn_zero_points *points, int64_t index)
{
    return tn_byte_at(points->dtype, points->data, index * points->stride);
}

/* result[batch..., m, n] = a[batch..., m, k] · b[batch..., k, n] */
typedef struct tn_gemm {
    int batch_rank;
    int64_t batch[TN_MAX_RANK];
    int64_t m, n, k;
    tn_matrices a, b;
    const void *packed_b; /* from pack_matrix(), when b is one constant matrix; b.data is then not read */
    tn_zero_points a_zero, b_zero; /* for bytes */
    tn_sink result;
} tn_gemm;

/* With fewer rows, a product waits for its weights and not for its arithmetic. */
#define TN_FEWEST_BF16_PAIR_ROWS 8

static inline bool tn_suits_bf16_pairs(const tn_gemm *gemm)
{
    return gemm->packed_b && gemm->batch_rank == 0 && gemm->a.dtype == TN_BF16 && gemm->b.dtype == TN_BF16 &&
           gemm->a.column_stride == 1 && gemm->k % 2 == 0 && gemm->m >= TN_FEWEST_BF16_PAIR_ROWS;
}

/* A matrix of floats as pack_matrix() left it. */
typedef struct tn_packed_matrix {
    const void *data;
    tn_dtype dtype;
} tn_packed_matrix;

#define TN_BLOCK_SIZE_UNIT 16

/* result[m, n] = a[m, k] · w[k, n], where w is (code - zero point) · scale: see TN_BLOCK_MATMUL. */
typedef struct tn_block_gemm {
    int64_t m, n, k;
    int64_t blocks, block_size; /* a multiple of the unit */
    int bits;
    tn_matrices a;
    tn_packed_matrix words; /* [word, n]: each 32 bits of a column's codes, moved as a float32 */
    tn_packed_matrix scales, zero_points; /* [block, n]; with no data, the zero points are the middle code */
    tn_sink result;
} tn_block_gemm;

#define TN_MAX_SPATIAL_RANK 3

/* result[batch, out..., out_channels] from dense input[batch, in..., in_channels] and dense
 * filter[out_channels, kernel..., in_channels / groups]. Fewer spatial axes are given as leading axes of
 * size 1, with stride and dilation 1 and no padding. */
typedef struct tn_convolution {
    tn_dtype dtype, filter_dtype; /* the same, unless they are bytes */
    int64_t batch, groups, in_channels, out_channels;
    int64_t in[TN_MAX_SPATIAL_RANK], out[TN_MAX_SPATIAL_RANK], kernel[TN_MAX_SPATIAL_RANK];
    int64_t strides[TN_MAX_SPATIAL_RANK], dilations[TN_MAX_SPATIAL_RANK];
    int64_t padding[TN_MAX_SPATIAL_RANK]; /* zeros before each axis; those after it follow from `out` */
    const void *input;
    const void *filter;
    const void *packed_filter; /* from pack_filter(); `filter` is then not read */

    /* If 2 or 4, a packed filter is applied by Winograd's method, to tiles of that side. That takes float32,
     * one group, and a kernel of 1x3x3 with no stride or dilation, over an input of depth 1. */
    int winograd_tile;

    tn_zero_points input_zero, filter_zero; /* for bytes */
    tn_sink result;
} tn_convolution;

/* Sums of this many products of centred bytes are exact in float32. */
#define TN_MOST_DEPTHWISE_BYTE_TERMS ((1 << 24) / (UINT8_MAX * UINT8_MAX))

/* The most outputs and inputs of a group that is too narrow for a matrix product. */
#define TN_MOST_DEPTHWISE_OUTPUTS 4
#define TN_MOST_DEPTHWISE_MEMBERS 8

/* Whether it goes to the routine for narrow groups. That takes bytes too, but packs their filter itself,
 * since it needs the zero points. */
static inline bool tn_is_depthwise(const tn_convolution *c)
{
    int64_t members = c->in_channels / c->groups,
            terms = members * c->kernel[0] * c->kernel[1] * c->kernel[2];
    return c->out_channels <= TN_MOST_DEPTHWISE_OUTPUTS * c->groups &&
           (members == 1 || (members > 1 && members <= TN_MOST_DEPTHWISE_MEMBERS && c->dilations[2] == 1)) &&
           (tn_is_float(c->dtype) || terms <= TN_MOST_DEPTHWISE_BYTE_TERMS);
}

/* [batch, head, position, feature], with the features adjacent. */
typedef struct tn_heads {
    const void *data;
    int64_t batch_stride, head_stride, position_stride;
} tn_heads;

/* Adds to the scores. It is [batch, head, query, key], but is never stored whole: rows() writes the rows
 * of `query_count` queries, each `keys` long, one after another. That costs a few cycles an element, so
 * rows that heads or queries share are asked for once. */
typedef struct tn_score_bias {
    void (*rows)(void *closure, int64_t batch, int64_t head, int64_t first_query, int64_t query_count,
                 float *out, int worker); /* NULL if there is no bias */
    void *closure;
    bool varies_by_head;  /* if not, rows() is called with head 0 */
    bool varies_by_query; /* if not, rows() is called for query 0 alone */
} tn_score_bias;

/* Keeps the weights for which tn_random(index in [batch, head, query, key], key) >= (float)ratio, and divides
 * them by 1 - ratio. */
typedef struct tn_dropout {
    double ratio;
    uint64_t key;
} tn_dropout;

/* result[batch, query, head, value_size] = dropout(softmax(scale · q·kᵀ + bias)) · v
 *
 * Query head h reads key and value head h / group. A key whose bias is -inf has weight 0 whatever its
 * score, and need not be read. A row with no other key, or with a score of NaN or +inf, has weights of
 * NaN; with `nan_weights_are_zero` its result is 0 instead. With no keys at all the result is 0. */
typedef struct tn_attention {
    tn_dtype dtype; /* of q, k and v */
    int64_t batch, heads, group, queries, keys, key_size, value_size;
    tn_heads q, k, v;
    float scale;
    tn_score_bias bias;
    bool nan_weights_are_zero;
    tn_dropout dropout;
    tn_sink result;
} tn_attention;

typedef struct tn_product_routines {
    /* Packing needs only n, k and b. One packed form serves every m, and keeps 16-bit weights 16-bit.
     * `packed` is aligned to TN_ALIGNMENT. */
    size_t (*packed_matrix_bytes)(const tn_gemm *gemm);
    void (*pack_matrix)(const tn_gemm *gemm, void *packed, tn_thread_pool *pool);
    bool (*gemm)(const tn_gemm *gemm, tn_team *team);

    /* Packing needs neither the input, nor its sizes, strides and padding. */
    size_t (*packed_filter_bytes)(const tn_convolution *convolution);
    void (*pack_filter)(const tn_convolution *convolution, void *packed, tn_thread_pool *pool);
    bool (*convolve)(const tn_convolution *convolution, tn_team *team);
} tn_product_routines;

typedef struct tn_heavy_routines {
    tn_product_routines floats;
    bool (*block_gemm)(const tn_block_gemm *gemm, tn_team *team);

    bool (*attend)(const tn_attention *attention, tn_team *team);

    /* Its result is the gradients of q, k and v in turn, each as [batch, position, query head, feature]. */
    bool (*differentiate_attention)(const tn_attention *attention, const tn_heads *result_gradient,
                                    tn_team *team);
} tn_heavy_routines;

/* Those that gain from instructions for dot products. */
typedef struct tn_dot_routines {
    tn_product_routines bytes;

    /* For codes of 4 bits. It rounds `a` to int8, with a scale for each block or each 32 elements of one. */
    bool (*multiply_rounded)(const tn_block_gemm *gemm, tn_team *team);

    /* If tn_suits_bf16_pairs(). NULL without such an instruction. */
    bool (*multiply_bf16)(const tn_gemm *gemm, tn_team *team);
} tn_dot_routines;

#endif
