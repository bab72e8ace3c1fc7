/* Runs a small Llama from tokens to its cross-entropy loss, and prints the loss beside PyTorch's.
 * Start it in examples/llama_loss, as `make demo` does. */
#include <math.h>
#include <stdio.h>
#include <tenon/tenon.h>

static int report(const tenon_device *device, const tenon_tensor *loss, const tenon_tensor *expected)
{
    float ours = *(const float *)loss->data, theirs = *(const float *)expected->data;
    printf("A two-layer Llama with SoftmaxCrossEntropyLoss, on %s\n", tenon_device_description(device));
    printf("Tenon's loss:   %.5f\n", ours);
    printf("PyTorch's loss: %.5f\n", theirs);
    return fabsf(ours - theirs) <= 1e-5f * theirs ? 0 : 1;
}

int main(void)
{
    tenon_model *model = NULL;
    tenon_device *device = NULL;
    tenon_program *program = NULL;
    tenon_context *context = NULL;
    tenon_tensor inputs[3] = {0}, expected = {0}, loss = {.name = "loss"};
    tenon_error error;

    int failed = tenon_tensor_load("test_data_set_0/input_0.pb", &inputs[0], &error) || /* input_ids */
                 tenon_tensor_load("test_data_set_0/input_1.pb", &inputs[1], &error) || /* attention_mask */
                 tenon_tensor_load("test_data_set_0/input_2.pb", &inputs[2], &error) || /* labels */
                 tenon_tensor_load("test_data_set_0/output_0.pb", &expected, &error) ||
                 tenon_model_load("model.onnx", &model, &error) ||       /* maps the file */
                 tenon_device_open("auto", NULL, &device, &error) ||     /* a usable GPU, else the CPU */
                 tenon_compile(model, device, NULL, &program, &error) || /* threads may share a program */
                 tenon_context_create(program, &context, &error) ||      /* each with its own context */
                 tenon_run(context, inputs, 3, &loss, 1, &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        failed = report(device, &loss, &expected);

    for (int i = 0; i < 3; i++)
        tenon_tensor_free(&inputs[i]);
    tenon_tensor_free(&expected);
    tenon_tensor_free(&loss);
    tenon_context_free(context);
    tenon_program_free(program);
    tenon_device_free(device);
    tenon_model_free(model);
    return failed;
}
