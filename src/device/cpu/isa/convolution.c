/* Convolution as a matrix product, for each image and group: filter[out channel, (in channel, tap)] times
 * patches[(in channel, tap), pixel]. The patches are never stored whole: one block's panels are filled
 * straight from the input.
 *
 * A row of patches is runs of input pixels with zeros between them, and where the runs lie depends on the
 * tap but not on the channel. So each block works that out once, as a list of moves for each tap. */
#include "device/cpu/isa/product.h"
#include "device/cpu/isa/routines.h"

enum { DEPTH, HEIGHT, WIDTH };

#define PACK_ROWS 64

static int64_t volume(const int64_t sizes[TN_MAX_SPATIAL_RANK])
{
    return tn_saturating_multiply(tn_saturating_multiply(sizes[DEPTH], sizes[HEIGHT]), sizes[WIDTH]);
}

static int64_t filter_row_length(const tn_convolution *c)
{
    return c->groups ? c->in_channels / c->groups * volume(c->kernel) : 0;
}

/* A packed filter is float32 [group, step, out channel, the step's part of a row], so that the product reads
 * it in order. */
static int64_t packed_offset(int64_t m, int64_t k, int64_t group, int64_t row, tn_span step)
{
    return (group * k + step.first) * m + row * step.count;
}

size_t tn_packed_filter_bytes(const tn_convolution *c)
{
    return (size_t)(c->out_channels * filter_row_length(c) * FLOAT_BYTES);
}

typedef struct packing_job {
    const tn_convolution *convolution;
    float *packed;
} packing_job;

static void pack_filter_rows(void *argument, int64_t index, int worker)
{
    (void)worker;
    const packing_job *job = argument;
    const tn_convolution *c = job->convolution;
    int64_t m = c->out_channels / c->groups, k = filter_row_length(c), depth = step_depth(k);
    tn_matrix filter = {c->filter, c->dtype, k, 1};
    for (int64_t row = index * PACK_ROWS; row < tn_min((index + 1) * PACK_ROWS, c->out_channels); row++) {
        for (int64_t first = 0; first < k; first += depth) {
            tn_span step = {first, tn_min(depth, k - first)};
            float *out = job->packed + packed_offset(m, k, row / m, row % m, step);
            for (int64_t i = 0; i < step.count; i += LANES) {
                int64_t count = tn_min(step.count - i, LANES);
                vector values =
                    vector_load_first_as(c->dtype, matrix_from(filter, row, first + i).data, count);
                vector_store_first(out + i, values, count);
            }
        }
    }
}

void tn_pack_filter(const tn_convolution *c, void *packed, tn_thread_pool *pool)
{
    tn_parallel_for(pool, tn_divide_up(c->out_channels, PACK_ROWS), pack_filter_rows,
                    &(packing_job){c, packed});
}

static tn_matrix locate_filter(const void *source, const tn_block *block, tn_span step)
{
    const tn_convolution *c = source;
    int64_t m = c->out_channels / c->groups, k = filter_row_length(c), group = block->item % c->groups;
    if (!c->packed_filter)
        return matrix_from((tn_matrix){c->filter, c->dtype, k, 1}, group * m + block->rows.first, step.first);
    const float *packed = c->packed_filter;
    return matrix_of_floats(packed + packed_offset(m, k, group, block->rows.first, step), step.count);
}

/* [in channel, pixel] of one image and group. */
static tn_matrix input_of(const tn_convolution *c, int64_t item)
{
    tn_matrix all = {c->input, c->dtype, volume(c->in), 1};
    return matrix_from(all, item * (c->in_channels / c->groups), 0);
}

static bool is_pointwise(const tn_convolution *c)
{
    for (int axis = 0; axis < TN_MAX_SPATIAL_RANK; axis++)
        if (c->kernel[axis] != 1 || c->strides[axis] != 1 || c->padding[axis] != 0 ||
            c->in[axis] != c->out[axis])
            return false;
    return true;
}

static void pack_pixels(const void *source, const tn_block *block, tn_span step, float *panels,
                        int64_t panel_stride, void *notes)
{
    (void)notes;
    tn_matrix pixels = matrix_from(input_of(source, block->item), step.first, block->columns.first);
    tn_pack_panels(panels, panel_stride, &pixels, step.count, block->columns.count);
}

/* Loads `count` pixels of a channel and stores them as a whole vector, with zeros after them. Moves run from
 * left to right and row after row, so what one stores beyond its share is overwritten by later ones. */
typedef struct move {
    int64_t from;
    int32_t to;
    int32_t count;
} move;

/* Ends the moves of a tap. */
#define NO_MORE_MOVES (-1)

typedef struct move_list {
    move *end;
    int64_t panel_stride;
    int64_t written; /* columns */
} move_list;

/* Returns how many of the `count` pixels one move could take. */
static int64_t add_move(move_list *list, int64_t column, int64_t from, int64_t count)
{
    int64_t in_panel = column % PANEL_WIDTH, width = tn_min(LANES, PANEL_WIDTH - in_panel);
    count = tn_min(count, width);
    *list->end++ =
        (move){from, (int32_t)(column / PANEL_WIDTH * list->panel_stride + in_panel), (int32_t)count};
    list->written = column + width;
    return count;
}

static void add_zeros_up_to(move_list *list, int64_t column)
{
    while (list->written < column)
        add_move(list, list->written, 0, 0);
}

/* `offsets` lead from an output pixel, scaled by the strides, to the tap's input pixel. */
static void list_tap_moves(move_list *list, const tn_convolution *c, const int64_t offsets[], tn_span columns,
                           const int64_t first_pixel[])
{
    int64_t stride = c->strides[WIDTH], x_offset = offsets[WIDTH];
    int64_t inside_begin = x_offset < 0 ? tn_divide_up(-x_offset, stride) : 0;
    int64_t inside_end = tn_min(tn_divide_up(tn_max(c->in[WIDTH] - x_offset, 0), stride), c->out[WIDTH]);
    int64_t z = first_pixel[DEPTH], y = first_pixel[HEIGHT];
    list->written = 0;
    /* `row` is the column at which x is 0. */
    for (int64_t row = -first_pixel[WIDTH]; row < columns.count; row += c->out[WIDTH]) {
        int64_t in_z = z * c->strides[DEPTH] + offsets[DEPTH],
                in_y = y * c->strides[HEIGHT] + offsets[HEIGHT];
        if (in_z >= 0 && in_z < c->in[DEPTH] && in_y >= 0 && in_y < c->in[HEIGHT]) {
            int64_t from = (in_z * c->in[HEIGHT] + in_y) * c->in[WIDTH] + x_offset;
            int64_t end = tn_min(inside_end, columns.count - row);
            for (int64_t x = tn_max(inside_begin, -row); x < end;) {
                add_zeros_up_to(list, row + x);
                x += add_move(list, row + x, from + x * stride, end - x);
            }
        }
        if (++y == c->out[HEIGHT]) {
            y = 0;
            z++;
        }
    }
    add_zeros_up_to(list, tn_round_up(columns.count, LANES));
    *list->end++ = (move){.count = NO_MORE_MOVES};
}

static void list_moves(move *moves, const tn_convolution *c, tn_span columns, int64_t panel_stride)
{
    move_list list = {moves, panel_stride};
    int64_t row = columns.first / c->out[WIDTH];
    int64_t first_pixel[] = {row / c->out[HEIGHT], row % c->out[HEIGHT], columns.first % c->out[WIDTH]};
    for (int64_t z = 0; z < c->kernel[DEPTH]; z++) {
        for (int64_t y = 0; y < c->kernel[HEIGHT]; y++) {
            for (int64_t x = 0; x < c->kernel[WIDTH]; x++) {
                int64_t offsets[] = {z, y, x};
                for (int axis = 0; axis < TN_MAX_SPATIAL_RANK; axis++)
                    offsets[axis] = offsets[axis] * c->dilations[axis] - c->padding[axis];
                list_tap_moves(&list, c, offsets, columns, first_pixel);
            }
        }
    }
}

/* A block's notes. Steps come in order, so each goes on from where the last one stopped. */
typedef struct patch_notes {
    const move *next;
    int64_t tap, channel;
    move moves[];
} patch_notes;

TEMPLATE void run_moves(tn_dtype dtype, int64_t stride, patch_notes *notes, tn_matrix input, int64_t taps,
                        float *panels, int64_t rows)
{
    /* A block reads too little of each channel for the processor to see the next one coming. */
    uintptr_t ahead = (uintptr_t)((taps == 1 ? 3 : 1) * input.row_stride * element_bytes(dtype));
    const move *next = notes->next;
    int64_t tap = notes->tap, channel = notes->channel;
    for (int64_t row = 0; row < rows; row++, next++, tap++) {
        if (tap == taps) {
            tap = 0;
            channel++;
            next = notes->moves;
        }
        const char *pixels = input.data + channel * input.row_stride * element_bytes(dtype);
        float *out = panels + row * PANEL_WIDTH;
        FORGET_ORIGIN(pixels);
        FORGET_ORIGIN(out);
        for (; next->count != NO_MORE_MOVES; next++) {
            const char *from = pixels + next->from * element_bytes(dtype);
            prefetch_to_l1((uintptr_t)from + ahead);
            if (stride == 2)
                prefetch_to_l1((uintptr_t)from + ahead + LINE_BYTES);
            bool is_whole = stride == 2 && next->count == LANES; /* which spares working out two masks */
            vector_store(out + next->to, is_whole ? vector_load_every(dtype, from, 2, LANES)
                                                  : vector_load_every(dtype, from, stride, next->count));
        }
    }
    *notes = (patch_notes){next, tap, channel};
}

static void pack_patches(const void *source, const tn_block *block, tn_span step, float *panels,
                         int64_t panel_stride, void *memory)
{
    const tn_convolution *c = source;
    patch_notes *notes = memory;
    if (step.first == 0) {
        *notes = (patch_notes){.next = notes->moves};
        list_moves(notes->moves, c, block->columns, panel_stride);
    }
    tn_matrix input = input_of(c, block->item);
    int64_t taps = volume(c->kernel), stride = c->strides[WIDTH];
    if (c->dtype == TN_F32 && stride == 1)
        run_moves(TN_F32, 1, notes, input, taps, panels, step.count);
    else if (c->dtype == TN_F32 && stride == 2)
        run_moves(TN_F32, 2, notes, input, taps, panels, step.count);
    else
        run_moves(c->dtype, stride, notes, input, taps, panels, step.count);
}

bool tn_convolve(const tn_convolution *c, tn_team *team)
{
    if (c->batch == 0 || c->out_channels == 0 || volume(c->out) == 0)
        return true;
    if (tn_suits_depthwise(c))
        return tn_convolve_depthwise(c, team);

    /* No two moves of a tap start at the same column. */
    int64_t most_moves = tn_saturating_multiply(volume(c->kernel), PANEL_WIDTH + 1);
    tn_product product = {
        .items = c->batch * c->groups,
        .m = c->out_channels / c->groups,
        .n = volume(c->out),
        .k = volume(c->in) ? filter_row_length(c) : 0,
        .source = c,
        .locate_a = locate_filter,
        .a_is_packed = c->packed_filter != NULL,
        .pack_b = is_pointwise(c) ? pack_pixels : pack_patches,
        .note_bytes_per_panel =
            tn_saturating_add(tn_saturating_multiply(most_moves, sizeof(move)), sizeof(patch_notes)),
        .result = c->result,
    };
    return tn_run_product(&product, team);
}
