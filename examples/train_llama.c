/* Trains a small Llama on a text, from random weights until it writes words, and exports it. Its tokens are
 * bytes. `make train` runs:
 *
 *     train_llama examples/llama_loss/model.onnx examples/train_llama.txt build/trained_llama.onnx */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/train.h>

#define STEPS 400
#define STEPS_PER_SAMPLE 100
#define ROWS 8
#define LENGTH 48 /* the tokens in a row, and so the most that the model learns to look back on */
#define SAMPLE_LENGTH 160
#define TEMPERATURE 0.5
#define LONGEST_TEXT (1 << 24)

#define QUOTED(number) #number
#define TEXT_OF(number) QUOTED(number)

static const tenon_option options[] = {{"learning_rate", "0.004"},
                                       {"schedule", "cosine"},
                                       {"warmup_steps", "20"},
                                       {"total_steps", TEXT_OF(STEPS)},
                                       {"clip_norm", "1"},
                                       {"no_decay", "*norm.weight"},
                                       {NULL, NULL}};

static unsigned char text[LONGEST_TEXT];
static size_t text_length;

/* From 0 up to 1, and the same on every machine. */
static double random_fraction(void)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (double)(state >> 11) * 0x1p-53;
}

/* The model moves the labels along by one itself, so they are the tokens again. */
static void describe_tokens(int64_t *tokens, const int64_t *shape, tenon_tensor *inputs)
{
    static int64_t ones[ROWS * LENGTH];
    for (int i = 0; i < ROWS * LENGTH; i++)
        ones[i] = 1;
    inputs[0] = (tenon_tensor){"input_ids", TENON_INT64, 2, shape, .data = tokens};
    inputs[1] = (tenon_tensor){"attention_mask", TENON_INT64, 2, shape, .data = ones};
    inputs[2] = (tenon_tensor){"labels", TENON_INT64, 2, shape, .data = tokens};
}

/* Each row is a stretch of the text, from a random place. */
static tenon_status take_step(tenon_trainer *trainer, tenon_error *error)
{
    int64_t tokens[ROWS][LENGTH], shape[] = {ROWS, LENGTH};
    for (int row = 0; row < ROWS; row++) {
        size_t start = (size_t)(random_fraction() * (double)(text_length - LENGTH + 1));
        for (size_t i = 0; i < LENGTH; i++)
            tokens[row][i] = text[start + i];
    }
    tenon_tensor inputs[3];
    describe_tokens((int64_t *)tokens, shape, inputs);
    return tenon_trainer_step(trainer, inputs, 3, error);
}

/* The largest score wins once each has Gumbel noise added, which draws from their softmax. */
static int64_t draw_byte(const float *logits)
{
    int64_t best = 0;
    double best_score = -INFINITY;
    for (int byte = 0; byte < 256; byte++) {
        double score = logits[byte] / TEMPERATURE - log(-log(random_fraction()));
        best = score > best_score ? byte : best;
        best_score = fmax(score, best_score);
    }
    return best;
}

/* Starts from the text's first byte, and adds one at a time. */
static tenon_status print_sample(tenon_trainer *trainer, tenon_error *error)
{
    int64_t tokens[SAMPLE_LENGTH] = {text[0]};
    for (int64_t count = 1; count < SAMPLE_LENGTH; count++) {
        int64_t seen = count < LENGTH ? count : LENGTH - 1, shape[] = {1, seen};
        tenon_tensor inputs[3], logits = {.name = "logits"};
        describe_tokens(tokens + count - seen, shape, inputs);
        tenon_status status = tenon_trainer_evaluate(trainer, inputs, 3, &logits, 1, NULL, error);
        if (status != TENON_OK)
            return status;
        tokens[count] = draw_byte((const float *)logits.data + (seen - 1) * logits.shape[2]);
        tenon_tensor_free(&logits);
    }
    fputs("    ", stdout);
    for (int i = 0; i < SAMPLE_LENGTH; i++)
        putchar(tokens[i] == '\n' ? ' ' : tokens[i] >= ' ' && tokens[i] <= '~' ? (int)tokens[i] : '?');
    puts("\n");
    fflush(stdout);
    return TENON_OK;
}

static tenon_status train(tenon_trainer *trainer, tenon_error *error)
{
    const tenon_progress *progress = tenon_trainer_progress(trainer);
    puts("Before training:");
    tenon_status status = print_sample(trainer, error);
    while (status == TENON_OK && progress->steps < STEPS) {
        status = take_step(trainer, error);
        if (status == TENON_OK && progress->steps % STEPS_PER_SAMPLE == 0) {
            printf("Step %d, loss %.3f:\n", (int)progress->steps, progress->loss);
            status = print_sample(trainer, error);
        }
    }
    return status;
}

/* Leaves out what an editor on Windows adds: a byte-order mark, and a carriage return to each line. */
static void read_text(const char *path)
{
    FILE *file = fopen(path, "rb");
    for (int byte; file && text_length < sizeof text && (byte = getc(file)) != EOF;) {
        if (byte != '\r')
            text[text_length++] = (unsigned char)byte;
        if (text_length == 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0)
            text_length = 0;
    }
    if (file)
        fclose(file);
    if (text_length < LENGTH) {
        fprintf(stderr, "%s must be a readable text of at least %d bytes\n", path, LENGTH);
        exit(1);
    }
}

int main(int count, char **words)
{
    if (count != 4) {
        fputs("Usage: train_llama MODEL TEXT EXPORT\n", stderr);
        return 1;
    }
    read_text(words[2]);

    tenon_model *model = NULL;
    tenon_device *device = NULL;
    tenon_trainer *trainer = NULL;
    tenon_error error;
    int failed = tenon_model_load(words[1], &model, &error) ||
                 tenon_device_open("auto", NULL, &device, &error) ||
                 tenon_trainer_create(model, device, options, &trainer, &error) || train(trainer, &error) ||
                 tenon_trainer_export(trainer, words[3], NULL, &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        printf("Exported %s, which any ONNX runtime can run.\n", words[3]);

    tenon_trainer_free(trainer);
    tenon_device_free(device);
    tenon_model_free(model);
    return failed;
}
