/* Checkpoints: a trainer opens the file, takes a step and saves. What it saves must open again. */
#include "fuzz.h"
#include "tenon/train.h"

static bool step(tenon_trainer *trainer)
{
    fuzz_feed feed = {0};
    const tenon_value_info *input;
    for (size_t i = 0; (input = tenon_trainer_input(trainer, i)); i++)
        fuzz_add_input(&feed, input, 3);
    tenon_error error;
    bool stepped = fuzz_succeeded(tenon_trainer_step(trainer, feed.inputs, feed.count, &error), &error);
    fuzz_free_feed(&feed);
    return stepped;
}

static void save_and_reopen(tenon_trainer *trainer, tenon_device *device)
{
    tenon_model *model = NULL;
    tenon_trainer *reopened = NULL;
    tenon_error error;
    fuzz_start_trial();
    if (!fuzz_succeeded(tenon_trainer_export(trainer, fuzz_scratch_path(), NULL, &error), &error) ||
        !fuzz_succeeded(tenon_trainer_save(trainer, fuzz_scratch_path(), NULL, &error), &error))
        return;
    if (fuzz_succeeded(tenon_model_load(fuzz_scratch_path(), &model, &error), &error) &&
        fuzz_succeeded(tenon_trainer_create(model, device, NULL, &reopened, &error), &error))
        FUZZ_REQUIRE(tenon_trainer_progress(reopened)->batches == tenon_trainer_progress(trainer)->batches);
    else
        FUZZ_REQUIRE(error.status == TENON_OUT_OF_MEMORY || error.status == TENON_CANCELLED);
    tenon_trainer_free(reopened);
    tenon_model_free(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    tenon_model *model;
    tenon_trainer *trainer;
    tenon_error error;
    fuzz_start_trial();
    if (!fuzz_succeeded(tenon_model_load_bytes(bytes, size, NULL, &model, &error), &error))
        return 0;
    tenon_device *device = fuzz_cpu();
    if (fuzz_succeeded(tenon_trainer_create(model, device, NULL, &trainer, &error), &error)) {
        fuzz_accepted += step(trainer);
        save_and_reopen(trainer, device);
        tenon_trainer_free(trainer);
    }
    tenon_device_free(device);
    tenon_model_free(model);
    return 0;
}
