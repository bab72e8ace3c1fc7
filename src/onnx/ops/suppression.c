/* NonMaxSuppression. Whether a box is kept depends on every choice before it, so the host makes them. */
#include <math.h>

#include "onnx/ops/ordering.h"

enum { BOXES, SCORES, MOST_KEPT, OVERLAP_THRESHOLD, SCORE_THRESHOLD };

typedef struct box {
    float low[2], high[2], area;
} box;

/* From two opposite corners, or else from the centre and the extents. */
static box read_box(const float *numbers, bool has_centre)
{
    box read;
    for (int axis = 0; axis < 2; axis++) {
        float first = numbers[axis], second = numbers[axis + 2];
        read.low[axis] = has_centre ? first - second / 2 : fminf(first, second);
        read.high[axis] = has_centre ? first + second / 2 : fmaxf(first, second);
    }
    read.area = (read.high[0] - read.low[0]) * (read.high[1] - read.low[1]);
    return read;
}

static bool overlap_exceeds(const box *first, const box *second, float threshold)
{
    float shared = 1;
    for (int axis = 0; axis < 2; axis++) {
        float low = first->low[axis] > second->low[axis] ? first->low[axis] : second->low[axis];
        float high = first->high[axis] < second->high[axis] ? first->high[axis] : second->high[axis];
        if (high <= low)
            return false;
        shared *= high - low;
    }
    return shared / (first->area + second->area - shared) > threshold;
}

static int compare_scores(const void *scores, int64_t first, int64_t second)
{
    return tn_compare_reals(((const float *)scores)[second], ((const float *)scores)[first]);
}

typedef struct suppression {
    const box *boxes;
    int64_t box_count, most_kept;
    float overlap_threshold;
    const float *score_threshold; /* or NULL */
    int64_t *places, *spare;
} suppression;

/* Leaves the boxes of one class at the start of `places`, the best first, and returns their number. */
static int64_t keep_best_boxes(const suppression *job, const float *scores)
{
    int64_t *places = job->places, candidates = 0, kept = 0;
    for (int64_t i = 0; i < job->box_count; i++) {
        if (!job->score_threshold || scores[i] > *job->score_threshold)
            places[candidates++] = i;
    }
    tn_sort_places(places, job->spare, candidates, compare_scores, scores);
    for (int64_t i = 0; i < candidates && kept < job->most_kept; i++) {
        int64_t rival = 0;
        while (rival < kept &&
               !overlap_exceeds(&job->boxes[places[rival]], &job->boxes[places[i]], job->overlap_threshold))
            rival++;
        if (rival == kept)
            places[kept++] = places[i];
    }
    return kept;
}

/* Writes a row of [sample, class, box] for each box that is kept, after a row that starts with their number.
 */
static void suppress_boxes(const tn_host_call *call)
{
    const tenon_tensor *operands = call->operands;
    const float *coordinates = operands[BOXES].data, *scores = operands[SCORES].data;
    int64_t classes = operands[SCORES].shape[1], count = operands[SCORES].shape[2];
    box *boxes = TN_NEW(call->arena, box, call->result->shape[0] > 1 ? count : 0);
    suppression job = {boxes, count, *(const int64_t *)operands[MOST_KEPT].data,
                       *(const float *)operands[OVERLAP_THRESHOLD].data,
                       call->operand_count > SCORE_THRESHOLD ? operands[SCORE_THRESHOLD].data : NULL};
    if (!(job.overlap_threshold >= 0 && job.overlap_threshold <= 1))
        tn_raise(call->arena, TENON_INVALID_ARGUMENT, "iou_threshold is %g, but must be from 0 to 1",
                 (double)job.overlap_threshold);
    int64_t *result = memset(call->result->data, 0, tn_tensor_bytes(call->result));
    if (call->result->shape[0] == 1)
        return;
    job.places = TN_NEW(call->arena, int64_t, count);
    job.spare = TN_NEW(call->arena, int64_t, count);
    for (int64_t sample = 0; sample < operands[SCORES].shape[0]; sample++) {
        for (int64_t i = 0; i < count; i++)
            boxes[i] = read_box(coordinates + (sample * count + i) * 4, *(const bool *)call->settings);
        for (int64_t label = 0; label < classes; label++) {
            int64_t kept = keep_best_boxes(&job, scores + (sample * classes + label) * count);
            for (int64_t i = 0; i < kept; i++)
                memcpy(result + 3 * ++result[0], (int64_t[]){sample, label, job.places[i]},
                       3 * sizeof *result);
        }
    }
}

static tn_value threshold_input(tn_builder *b, const tn_operation *op, int index, const char *name)
{
    if (!tn_optional_input(op, index))
        return NULL;
    return tn_cast(b, tn_checked_scalar(b, tn_typed_input(b, op, index, TN_ON_FLOATS), name), TN_F32);
}

void tn_lower_non_max_suppression(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value scores = tn_checked_rank(b, tn_typed_input(b, op, SCORES, TN_ON_FLOATS), 3, 3, "scores");
    tn_value boxes =
        tn_checked_shape(b, tn_typed_input(b, op, BOXES, TN_ON_FLOATS),
                         (tn_shape){3, {scores->dims[0], scores->dims[2], tn_size_constant(s, 4)}},
                         "boxes must have 4 numbers for each sample and box of the scores");
    tn_size most_kept = s->zero;
    if (tn_optional_input(op, MOST_KEPT)) {
        const char *name = "max_output_boxes_per_class";
        tn_value most = tn_checked_scalar(b, tn_typed_input(b, op, MOST_KEPT, TN_ON_INTEGERS), name);
        most_kept = tn_size_min(s, tn_size_max(s, tn_as_size(b, most, name), s->zero), scores->dims[2]);
    }
    tn_value operands[SCORE_THRESHOLD + 1] = {tn_cast(b, boxes, TN_F32)};
    operands[SCORES] = tn_cast(b, scores, TN_F32);
    operands[MOST_KEPT] = tn_size_scalar(b, most_kept);
    tn_value overlap = threshold_input(b, op, OVERLAP_THRESHOLD, "iou_threshold");
    operands[OVERLAP_THRESHOLD] = overlap ? overlap : tn_real(b, TN_F32, 0);
    operands[SCORE_THRESHOLD] = threshold_input(b, op, SCORE_THRESHOLD, "score_threshold");

    const char *name = "center_point_box";
    bool has_centre = tn_checked_range(b, tn_attribute_int(b, op, name, 0), 0, 1, name);
    tn_host_work work = {"non_max_suppression", suppress_boxes, TN_COPY(b->arena, &has_centre, 1)};
    tn_size room = tn_size_multiply(s, tn_size_product(s, scores->dims, 2), most_kept);
    tn_value rows = tn_host(b, work, operands, SCORE_THRESHOLD + (operands[SCORE_THRESHOLD] != NULL), TN_I64,
                            &(tn_shape){2, {tn_size_plus(s, room, 1), tn_size_constant(s, 3)}});
    tn_size kept = tn_length_found(b, tn_pick(b, tn_pick(b, rows, 0, s->zero), 0, s->zero), room);
    tn_set_output(op, 0, tn_slice(b, rows, 0, s->one, 1, kept));
}
