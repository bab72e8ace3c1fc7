/* What train.h promises, on a linear regression whose steps plain C can take. */
#include <math.h>

#include "onnx_writer.h"
#include "tenon/train.h"

#define WIDTH 4
#define ROWS 6
#define RATE 0.125

/* ---- The model and its data ---- */

typedef struct parameters {
    float weight[WIDTH], bias[1];
} parameters;

static const parameters first = {{0.5f, -1, 0.25f, 2}, {0.75f}};
static float x[ROWS][WIDTH], targets[ROWS];
static tenon_tensor feed[2];
static tenon_error error;

#define assert_ok(call) ((call) == TENON_OK ? (void)0 : fail_with_message(#call))

static void fail_with_message(const char *call)
{
    fail_msg("%s: %s", call, error.message);
}

static message floats(const char *name, const float *elements, int count)
{
    message data = {(const uint8_t *)elements, (size_t)count * sizeof(float)};
    return weight(vector(name, TENON_FLOAT32, count, nested(9, data)));
}

/* y = x · weight + bias */
static message regression(void)
{
    message dims = JOIN(nested(1, text(2, "rows")), nested(1, integer(1, WIDTH)));
    message type = nested(1, JOIN(integer(1, TENON_FLOAT32), nested(2, dims)));
    return model_of(JOIN(nested(11, JOIN(text(1, "x"), nested(2, type))),
                         floats("weight", first.weight, WIDTH), floats("bias", first.bias, 1),
                         node("MatMul", "x weight", "product", NOTHING),
                         node("Add", "product bias", "y", NOTHING), output("y")));
}

static int set_up(void **state)
{
    static const int64_t shape[] = {ROWS, WIDTH};
    for (int row = 0; row < ROWS; row++) {
        for (int i = 0; i < WIDTH; i++)
            x[row][i] = (float)((row * WIDTH + i) * 37 % 23 - 11) / 16;
        targets[row] = (float)(row % 3);
    }
    feed[0] = (tenon_tensor){"x", TENON_FLOAT32, 2, shape, .data = x};
    feed[1] = (tenon_tensor){"labels", TENON_FLOAT32, 1, shape, .data = targets};
    return make_scratch(state);
}

/* Returns the mean squared error. */
static double work_out(const parameters *p, parameters *out_gradients)
{
    double loss = 0;
    *out_gradients = (parameters){0};
    for (int row = 0; row < ROWS; row++) {
        float miss = p->bias[0] - targets[row];
        for (int i = 0; i < WIDTH; i++)
            miss += x[row][i] * p->weight[i];
        for (int i = 0; i < WIDTH; i++)
            out_gradients->weight[i] += 2 * miss * x[row][i] / ROWS;
        out_gradients->bias[0] += 2 * miss / ROWS;
        loss += (double)miss * miss / ROWS;
    }
    return loss;
}

static parameters descend(parameters p, int steps)
{
    for (int step = 0; step < steps; step++) {
        parameters gradients;
        work_out(&p, &gradients);
        for (int i = 0; i < WIDTH; i++)
            p.weight[i] -= (float)RATE * gradients.weight[i];
        p.bias[0] -= (float)RATE * gradients.bias[0];
    }
    return p;
}

/* ---- Trainers ---- */

static const tenon_option descent[] = {
    {"criterion", "mse"}, {"optimizer", "sgd"}, {"learning_rate", "0.125"}, {0}};
static const tenon_option adamw[] = {{"criterion", "mse"}, {"accumulate", "2"}, {"no_decay", "bias"}, {0}};

/* The model and the device are freed at once: the trainer keeps what it needs of them. */
static tenon_status try_to_open(const char *path, const tenon_option *options, tenon_trainer **out_trainer)
{
    tenon_model *model = NULL;
    tenon_device *device = NULL;
    tenon_status status = tenon_model_load(path, &model, &error);
    if (status == TENON_OK)
        status = tenon_device_open("cpu", (tenon_option[]){{"threads", "1"}, {0}}, &device, &error);
    if (status == TENON_OK)
        status = tenon_trainer_create(model, device, options, out_trainer, &error);
    tenon_model_free(model);
    tenon_device_free(device);
    return status;
}

static tenon_trainer *open_trainer(const tenon_option *options)
{
    tenon_trainer *trainer = NULL;
    assert_ok(try_to_open(write_file("model.onnx", regression()), options, &trainer));
    return trainer;
}

static parameters read_parameters(tenon_trainer *trainer)
{
    parameters p;
    tenon_tensor weight, bias;
    assert_ok(tenon_trainer_read_weight(trainer, "weight", &weight, &error));
    assert_ok(tenon_trainer_read_weight(trainer, "bias", &bias, &error));
    memcpy(p.weight, weight.data, sizeof p.weight);
    memcpy(p.bias, bias.data, sizeof p.bias);
    tenon_tensor_free(&weight);
    tenon_tensor_free(&bias);
    return p;
}

static void assert_within(parameters got, parameters want, float tolerance)
{
    for (int i = 0; i < WIDTH; i++)
        assert_true(fabsf(got.weight[i] - want.weight[i]) <= tolerance);
    assert_true(fabsf(got.bias[0] - want.bias[0]) <= tolerance);
}

/* ---- Tests ---- */

static void steps_follow_plain_c(void **state)
{
    (void)state;
    tenon_trainer *trainer = open_trainer(descent);
    const tenon_progress *progress = tenon_trainer_progress(trainer);
    assert_string_equal(tenon_trainer_input(trainer, 1)->name, "labels");
    assert_null(tenon_trainer_input(trainer, 2));
    assert_null(tenon_trainer_weight(trainer, 1)->why_frozen);
    assert_null(tenon_trainer_weight(trainer, 2));
    for (int step = 0; step < 5; step++) {
        parameters before = descend(first, step), gradients;
        assert_ok(tenon_trainer_step(trainer, feed, 2, &error));
        assert_true(fabs(progress->loss - work_out(&before, &gradients)) < 1e-5);
        assert_int_equal(progress->steps, step + 1);
    }
    assert_within(read_parameters(trainer), descend(first, 5), 1e-5f);
    tenon_trainer_free(trainer);
}

static void gradients_go_to_the_callers_memory_or_outlive_the_trainer(void **state)
{
    (void)state;
    tenon_trainer *trainer = open_trainer(descent);
    parameters got, want;
    double loss;
    tenon_tensor gradients[] = {{"bias"},
                                {"weight", TENON_FLOAT32, 1, (int64_t[]){WIDTH}, .data = got.weight}};
    assert_ok(tenon_trainer_gradients(trainer, feed, 2, gradients, 2, &loss, &error));
    assert_failure(tenon_trainer_gradients(trainer, feed, 2, &(tenon_tensor){"x"}, 1, NULL, &error), &error,
                   TENON_INVALID_ARGUMENT, "not a weight");
    tenon_trainer_free(trainer);
    assert_string_equal(gradients[0].name, "bias");
    assert_null(gradients[1].owner);
    got.bias[0] = *(float *)gradients[0].data;
    assert_true(fabs(loss - work_out(&first, &want)) < 1e-5);
    assert_within(got, want, 1e-5f);
    tenon_tensor_free(&gradients[0]);
}

static void scale_vector(tenon_trainer *trainer, tenon_trainer_buffer which, float factor)
{
    tenon_tensor vector = tenon_trainer_vector(trainer, which);
    for (int64_t i = 0; i < vector.shape[0]; i++)
        ((float *)vector.data)[i] *= factor;
}

static void what_is_written_to_the_vectors_takes_effect(void **state)
{
    (void)state;
    tenon_trainer *trainer = open_trainer(descent);
    assert_ok(tenon_trainer_accumulate(trainer, feed, 2, &error));
    scale_vector(trainer, TENON_ALL_GRADIENTS, 0);
    assert_ok(tenon_trainer_update(trainer, &error));
    assert_within(read_parameters(trainer), first, 0);
    scale_vector(trainer, TENON_ALL_WEIGHTS, 0);
    assert_ok(tenon_trainer_step(trainer, feed, 2, &error));
    assert_within(read_parameters(trainer), descend((parameters){0}, 1), 1e-6f);
    tenon_trainer_free(trainer);
}

static void the_last_of_two_notes_with_one_name_is_saved(void **state)
{
    (void)state;
    tenon_trainer *trainer = open_trainer(descent);
    const char *path = scratch_path("noted.onnx");
    const tenon_option notes[] = {{"note:row", "1"}, {"note:row", "2"}, {0}};
    assert_failure(tenon_trainer_export(trainer, path, notes, &error), &error, TENON_INVALID_ARGUMENT,
                   "note:row");
    assert_ok(tenon_trainer_save(trainer, path, notes, &error));
    tenon_trainer_free(trainer);
    tenon_model *model;
    assert_ok(tenon_model_load(path, &model, &error));
    int found = 0;
    for (const tenon_option *entry = tenon_model_metadata(model); entry->key; entry++) {
        if (strcmp(entry->key, "tenon.training/note/row") == 0) {
            assert_string_equal(entry->value, "2");
            found++;
        }
    }
    assert_int_equal(found, 1);
    tenon_model_free(model);
}

static void null_arguments_are_refused(void **state)
{
    (void)state;
    tenon_trainer *trainer = open_trainer(descent), *none = trainer;
    tenon_tensor tensor;
    char *shown;
    const tenon_status statuses[] = {
        tenon_trainer_create(NULL, NULL, NULL, &none, NULL),
        tenon_trainer_step(NULL, feed, 2, NULL),
        tenon_trainer_step(trainer, NULL, 2, NULL),
        tenon_trainer_step(trainer, &(tenon_tensor){0}, 1, NULL),
        tenon_trainer_update(NULL, NULL),
        tenon_trainer_evaluate(trainer, feed, 2, NULL, 1, NULL, NULL),
        tenon_trainer_gradients(trainer, feed, 2, &(tenon_tensor){0}, 1, NULL, NULL),
        tenon_trainer_read_weight(trainer, NULL, &tensor, NULL),
        tenon_trainer_save(trainer, NULL, NULL, NULL),
        tenon_trainer_export(NULL, "", NULL, NULL),
        tenon_trainer_inspect(trainer, feed, 2, NULL, &shown, NULL)};
    for (int i = 0; i < TN_COUNT_OF(statuses); i++)
        assert_int_equal(statuses[i], TENON_INVALID_ARGUMENT);
    assert_null(none);
    tenon_trainer_free(trainer);
    tenon_trainer_free(NULL);
}

/* Goes on from wherever `*trainer` has got to: a step and a half, a checkpoint, and the rest from that. */
static tenon_status finish_run(const char *model, const char *checkpoint, tenon_trainer **trainer)
{
    if (!*trainer)
        TN_CHECK(try_to_open(model, adamw, trainer));
    for (;;) {
        const tenon_progress *progress = tenon_trainer_progress(*trainer);
        if (progress->batches == 4)
            return TENON_OK;
        if (progress->batches == 3) {
            tenon_trainer *resumed;
            TN_CHECK(tenon_trainer_save(*trainer, checkpoint, NULL, &error));
            TN_CHECK(try_to_open(checkpoint, NULL, &resumed));
            tenon_trainer_free(*trainer);
            *trainer = resumed;
        }
        TN_CHECK(tenon_trainer_step(*trainer, feed, 2, &error));
    }
}

static void a_run_survives_each_failed_allocation(void **state)
{
    (void)state;
    const char *model = scratch_path("model.onnx"), *checkpoint = scratch_path("run.onnx");
    tenon_trainer *trainer = open_trainer(adamw);
    for (int batch = 0; batch < 4; batch++)
        assert_ok(tenon_trainer_step(trainer, feed, 2, &error));
    parameters want = read_parameters(trainer);
    tenon_trainer_free(trainer);

    tenon_status status = TENON_OUT_OF_MEMORY;
    int allowed = 0;
    for (; status != TENON_OK; allowed++) {
        trainer = NULL;
        allocations_allowed = allowed;
        tn_set_allocation_gate(limit_allocations);
        status = finish_run(model, checkpoint, &trainer);
        tn_set_allocation_gate(NULL);
        if (status != TENON_OK)
            assert_failure(status, &error, TENON_OUT_OF_MEMORY, "memory");
        assert_ok(finish_run(model, checkpoint, &trainer));
        assert_within(read_parameters(trainer), want, 0);
        tenon_trainer_free(trainer);
    }
    assert_true(allowed > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_follow_plain_c),
        cmocka_unit_test(gradients_go_to_the_callers_memory_or_outlive_the_trainer),
        cmocka_unit_test(what_is_written_to_the_vectors_takes_effect),
        cmocka_unit_test(the_last_of_two_notes_with_one_name_is_saved),
        cmocka_unit_test(null_arguments_are_refused),
        cmocka_unit_test(a_run_survives_each_failed_allocation),
    };
    return cmocka_run_group_tests(tests, set_up, remove_scratch);
}
