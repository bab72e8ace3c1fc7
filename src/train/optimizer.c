/* The update. Its arithmetic is PyTorch's, in PyTorch's order. Whatever changes from step to step is worked
 * out on the host, in double precision, and fed as a few coefficients, so the kernel is compiled once. */
#include <math.h>

#include "base/integer.h"
#include "runtime/options.h"
#include "train/trainer.h"

#define SMALLEST_SCALE_EXPONENT (-24)
#define LARGEST_SCALE_EXPONENT 60

/* The formulas' inputs. Their outputs are the next weights and moments, in the same order. */
enum { COEFFICIENTS, GRADIENTS, WEIGHTS, FIRST_MOMENTS, SECOND_MOMENTS, OPERAND_COUNT };

/* The coefficients. */
enum {
    GRADIENT_FACTOR, /* undoes the loss scale and the sum over batches, and clips */
    STEP_SIZE,
    DECAY,
    FIRST_KEPT,
    FIRST_TAKEN,
    SECOND_KEPT,
    SECOND_TAKEN,
    SECOND_CORRECTION,
    EPSILON,
    COEFFICIENT_COUNT
};

/* ---- Formulas ---- */

static tn_value coefficient(tn_builder *b, const tn_operation *op, int index)
{
    return tn_pick(b, tn_input(b, op, COEFFICIENTS), 0, tn_size_constant(b->sizes, index));
}

static tn_value scaled(tn_builder *b, const tn_operation *op, tn_value x, int index)
{
    return tn_binary(b, TN_MUL, x, coefficient(b, op, index));
}

/* An input, spelled with the weights' length. */
static tn_value operand(tn_builder *b, const tn_operation *op, int index)
{
    return tn_require_dim(b, tn_input(b, op, index), 0, tn_input(b, op, WEIGHTS)->dims[0],
                          "the vectors must be equally long");
}

static void lower_adamw(tn_builder *b, const tn_operation *op)
{
    tn_value gradient = scaled(b, op, operand(b, op, GRADIENTS), GRADIENT_FACTOR);
    tn_value first = operand(b, op, FIRST_MOMENTS);
    first = tn_binary(b, TN_ADD, first, scaled(b, op, tn_binary(b, TN_SUB, gradient, first), FIRST_TAKEN));
    tn_value square = tn_binary(b, TN_MUL, scaled(b, op, gradient, SECOND_TAKEN), gradient);
    tn_value second =
        tn_binary(b, TN_ADD, scaled(b, op, operand(b, op, SECOND_MOMENTS), SECOND_KEPT), square);
    tn_value spread = scaled(b, op, tn_unary(b, TN_SQRT, second), SECOND_CORRECTION);
    spread = tn_binary(b, TN_ADD, spread, coefficient(b, op, EPSILON));
    tn_value step = tn_binary(b, TN_DIV, scaled(b, op, first, STEP_SIZE), spread);
    tn_set_output(op, 0, tn_binary(b, TN_SUB, scaled(b, op, operand(b, op, WEIGHTS), DECAY), step));
    tn_set_output(op, 1, first);
    tn_set_output(op, 2, second);
}

/* The variant is whether the momentum is Nesterov's. */
static void lower_sgd(tn_builder *b, const tn_operation *op)
{
    tn_value weights = operand(b, op, WEIGHTS), decay = scaled(b, op, weights, DECAY);
    tn_value direction =
        tn_binary(b, TN_ADD, scaled(b, op, operand(b, op, GRADIENTS), GRADIENT_FACTOR), decay);
    if (tn_optional_input(op, FIRST_MOMENTS)) {
        tn_value momentum = scaled(b, op, operand(b, op, FIRST_MOMENTS), FIRST_KEPT);
        momentum = tn_binary(b, TN_ADD, momentum, scaled(b, op, direction, FIRST_TAKEN));
        tn_set_output(op, 1, momentum);
        direction =
            op->variant ? tn_binary(b, TN_ADD, direction, scaled(b, op, momentum, FIRST_KEPT)) : momentum;
    }
    tn_set_output(op, 0, tn_binary(b, TN_SUB, weights, scaled(b, op, direction, STEP_SIZE)));
}

static void lower_sum(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_binary(b, TN_ADD, tn_input(b, op, 0), tn_input(b, op, 1)));
}

static void lower_sum_of_squares(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_set_output(op, 0, tn_reduce(b, TN_ADD, tn_binary(b, TN_MUL, x, x), TN_AXIS(0)));
}

/* By the number of moments. */
static const char *const update_inputs[][OPERAND_COUNT + 1] = {
    {"coefficients", "gradients", "weights"},
    {"coefficients", "gradients", "weights", "first"},
    {"coefficients", "gradients", "weights", "first", "second"}};
static const char *const update_outputs[][4] = {
    {"next weights"}, {"next weights", "next first"}, {"next weights", "next first", "next second"}};

int tn_moment_count(const tn_settings *settings)
{
    return settings->optimizer == TN_ADAMW ? 2 : settings->momentum != 0;
}

tenon_status tn_open_optimizer(tenon_trainer *trainer, tenon_error *error)
{
    static const tn_onnx_op sum = {"sum", 0, {2, 2}, lower_sum},
                            norm = {"norm", 0, {1, 1}, lower_sum_of_squares};
    static const tn_onnx_op updates[] = {{"sgd", 0, {3, 4}, lower_sgd},
                                         {"sgd", 0, {4, 4}, lower_sgd, true},
                                         {"adamw", 0, {5, 5}, lower_adamw}};
    static const char *const two[] = {"x", "y", NULL}, *const one[] = {"x", NULL},
                             *const result[] = {"result", NULL};
    const tn_settings *s = &trainer->settings;
    TN_CHECK(tn_open_formula(trainer->device, &sum, two, result, &trainer->adding, error));
    TN_CHECK(tn_open_formula(trainer->device, &norm, one, result, &trainer->measuring, error));
    return tn_open_formula(trainer->device, &updates[s->optimizer == TN_ADAMW ? 2 : s->nesterov],
                           update_inputs[tn_moment_count(s)], update_outputs[tn_moment_count(s)],
                           &trainer->updating, error);
}

/* ---- Coefficients ---- */

/* As transformers' schedules with warm-up, whose first step has the rate 0. */
static double learning_rate_at(const tn_settings *s, int64_t step)
{
    if (step < s->warmup_steps)
        return s->learning_rate * (double)step / (double)s->warmup_steps;
    if (s->schedule == TN_CONSTANT_RATE)
        return s->learning_rate;
    double done = fmin((double)(step - s->warmup_steps) / (double)(s->total_steps - s->warmup_steps), 1);
    return s->learning_rate * (s->schedule == TN_LINEAR_RATE ? 1 - done : (1 + cos(M_PI * done)) / 2);
}

static void work_out(const tenon_trainer *trainer, double rate, double decay, double *c)
{
    const tn_settings *s = &trainer->settings;
    double number = (double)(trainer->progress.steps - trainer->progress.skipped_steps + 1);
    if (s->optimizer == TN_SGD) {
        c[STEP_SIZE] = rate;
        c[DECAY] = decay;
        c[FIRST_KEPT] = s->momentum;
        c[FIRST_TAKEN] = number == 1 ? 1 : 1 - s->dampening;
        return;
    }
    c[STEP_SIZE] = rate / (1 - pow(s->beta1, number));
    c[DECAY] = 1 - rate * decay;
    c[FIRST_TAKEN] = 1 - s->beta1;
    c[SECOND_KEPT] = s->beta2;
    c[SECOND_TAKEN] = 1 - s->beta2;
    c[SECOND_CORRECTION] = 1 / sqrt(1 - pow(s->beta2, number));
    c[EPSILON] = s->epsilon;
}

/* ---- Running ---- */

tenon_status tn_add_batch_gradients(tenon_trainer *trainer, tenon_error *error)
{
    tenon_tensor terms[] = {tn_stretch_of(trainer, TN_GRADIENTS, "x", 0, &trainer->length),
                            tn_stretch_of(trainer, TN_BATCH_GRADIENTS, "y", 0, &trainer->length)};
    tenon_tensor sum = tn_stretch_of(trainer, TN_GRADIENTS, "result", 0, &trainer->length);
    return tenon_run(trainer->adding, terms, 2, &sum, 1, error);
}

static tenon_status measure_gradients(tenon_trainer *trainer, double *out_norm, tenon_error *error)
{
    tn_scalar element;
    tenon_tensor gradients = tn_stretch_of(trainer, TN_GRADIENTS, "x", 0, &trainer->length);
    tenon_tensor sum = {"result", trainer->dtype, 1, (int64_t[]){1}, NULL, &element};
    TN_CHECK(tenon_run(trainer->measuring, &gradients, 1, &sum, 1, error));
    *out_norm = sqrt(tn_scalar_load(trainer->dtype, &element, 0).real);
    return TENON_OK;
}

static tenon_status update_stretch(tenon_trainer *trainer, const double *coefficients, int64_t offset,
                                   int64_t length, tenon_error *error)
{
    static const tn_vector vectors[] = {
        [GRADIENTS] = TN_GRADIENTS, TN_WEIGHTS, TN_FIRST_MOMENTS, TN_SECOND_MOMENTS};
    int moment_count = tn_moment_count(&trainer->settings), input_count = FIRST_MOMENTS + moment_count;
    tn_scalar rounded[COEFFICIENT_COUNT];
    for (int i = 0; i < COEFFICIENT_COUNT; i++)
        tn_scalar_store(trainer->dtype, rounded, i, (tn_scalar){.real = coefficients[i]});
    const char *const *names = update_inputs[moment_count];
    tenon_tensor inputs[OPERAND_COUNT] = {
        {names[0], trainer->dtype, 1, (int64_t[]){COEFFICIENT_COUNT}, NULL, rounded}};
    tenon_tensor outputs[OPERAND_COUNT - WEIGHTS];
    for (int i = GRADIENTS; i < input_count; i++)
        inputs[i] = tn_stretch_of(trainer, vectors[i], names[i], offset, &length);
    for (int i = 0; i <= moment_count; i++)
        outputs[i] =
            tn_stretch_of(trainer, vectors[WEIGHTS + i], update_outputs[moment_count][i], offset, &length);
    return length ? tenon_run(trainer->updating, inputs, (size_t)input_count, outputs,
                              (size_t)moment_count + 1, error)
                  : TENON_OK;
}

static tenon_status need_moments(tenon_trainer *trainer, tenon_error *error)
{
    for (int i = 0; i < tn_moment_count(&trainer->settings); i++)
        TN_CHECK(tn_need_vector(trainer, TN_FIRST_MOMENTS + i, error));
    return TENON_OK;
}

static tenon_status update_weights(tenon_trainer *trainer, double rate, double gradient_factor,
                                   tenon_error *error)
{
    TN_CHECK(need_moments(trainer, error));
    double coefficients[COEFFICIENT_COUNT] = {gradient_factor};
    work_out(trainer, rate, trainer->settings.weight_decay, coefficients);
    TN_CHECK(update_stretch(trainer, coefficients, 0, trainer->decayed_length, error));
    work_out(trainer, rate, 0, coefficients);
    return update_stretch(trainer, coefficients, trainer->decayed_length,
                          trainer->length - trainer->decayed_length, error);
}

/* An update of the spare elements takes the same workspace and kernels as a real one. */
tenon_status tn_rehearse_update(tenon_trainer *trainer, tenon_error *error)
{
    if (trainer->has_rehearsed_update)
        return TENON_OK;
    double norm, coefficients[COEFFICIENT_COUNT] = {[EPSILON] = 1};
    TN_CHECK(measure_gradients(trainer, &norm, error));
    TN_CHECK(need_moments(trainer, error));
    TN_CHECK(update_stretch(trainer, coefficients, trainer->length, TN_SPARE_ELEMENTS, error));
    trainer->has_rehearsed_update = true;
    return TENON_OK;
}

static void adjust_loss_scale(tenon_trainer *trainer, bool overflowed)
{
    tn_count_up(&trainer->steps_at_scale);
    if (overflowed || trainer->steps_at_scale >= trainer->settings.loss_scale_steps) {
        int64_t exponent = trainer->scale_exponent + (overflowed ? -1 : 1);
        trainer->scale_exponent = tn_min(tn_max(exponent, SMALLEST_SCALE_EXPONENT), LARGEST_SCALE_EXPONENT);
        trainer->steps_at_scale = 0;
    }
    trainer->progress.loss_scale = ldexp(1, (int)trainer->scale_exponent);
}

tenon_status tenon_trainer_update(tenon_trainer *trainer, tenon_error *error)
{
    if (!trainer)
        return tn_null_argument(error, __func__);
    tenon_progress *progress = &trainer->progress;
    if (progress->pending_batches == 0)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "there are no gradients to update by; run a batch first");
    double norm = 0, factor = 1 / (progress->loss_scale * progress->pending_batches);
    TN_CHECK(measure_gradients(trainer, &norm, error));
    norm *= factor;
    double rate = learning_rate_at(&trainer->settings, progress->steps);
    if (trainer->settings.clip_norm > 0)
        factor *= fmin(1, trainer->settings.clip_norm / (norm + 1e-6));
    if (isfinite(norm))
        TN_CHECK(update_weights(trainer, rate, factor, error));

    tn_count_up(&progress->steps);
    progress->pending_batches = 0;
    progress->skipped_last_step = !isfinite(norm);
    if (progress->skipped_last_step)
        tn_count_up(&progress->skipped_steps);
    progress->gradient_norm = norm;
    progress->learning_rate = rate;
    if (progress->scales_loss)
        adjust_loss_scale(trainer, progress->skipped_last_step);
    return TENON_OK;
}
