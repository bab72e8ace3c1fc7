/* The data of `tenon train`. A batch depends only on the seed and its number, so a run can resume anywhere.
 * python/tenon/_batches.py takes the rows in the same order. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "train.h"

#define DEFAULT_BATCH_SIZE 32

/* ---- Loading ---- */

static void add_array(cli_data *data, tenon_tensor array, const char *path)
{
    data->paths[data->arrays.count] = path;
    cli_add_input(&data->arrays, array);
}

/* `word` is NAME=FILE, where a name that the model lacks may be a criterion's target; or a file that holds
 * the names. */
static void load_word(cli_data *data, const tenon_model *model, const char *word, const char *target)
{
    const char *name = cli_named_input(model, word);
    if (!name && strchr(word, '=') && access(word, F_OK) != 0)
        name = cli_format("%.*s", (int)strcspn(word, "="), word);
    if (name && *name) {
        const char *path = word + strlen(name) + 1;
        tenon_tensor array = cli_load_value(path, &(tenon_value_info){name});
        array.name = name;
        add_array(data, array, path);
        return;
    }
    cli_tensors loaded = cli_load_unnamed(model, word, target);
    for (const tenon_tensor *array = loaded.items; array < loaded.items + loaded.count; array++) {
        if (!cli_find_input(model, array->name) && strcmp(array->name, target) != 0)
            cli_fail(TENON_INVALID_ARGUMENT, "\"%s\" does not say which input it is for; write NAME=FILE",
                     word);
        add_array(data, *array, loaded.count == 1 ? word : cli_format("%s:%s", word, array->name));
    }
}

static int64_t count_rows(const cli_data *data)
{
    const char *first = NULL;
    int64_t rows = 0;
    for (size_t i = 0; i < data->arrays.count; i++) {
        const tenon_tensor *array = &data->arrays.items[i];
        if (array->rank == 0)
            continue;
        if (first && array->shape[0] != rows)
            cli_fail(TENON_INVALID_ARGUMENT,
                     "\"%s\" has %" PRId64 " rows and \"%s\" has %" PRId64
                     "; every array needs one row for each example",
                     first, rows, data->paths[i], array->shape[0]);
        first = data->paths[i];
        rows = array->shape[0];
    }
    if (!rows)
        cli_fail(TENON_INVALID_ARGUMENT, "\"%s\" has no rows; an array needs one row for each example",
                 first ? first : data->paths[0]);
    return rows;
}

/* 0 if the model leaves it open. */
static int64_t fixed_batch_size(const tenon_model *model, cli_tensors arrays)
{
    for (size_t i = 0; i < arrays.count; i++) {
        const tenon_value_info *input = cli_find_input(model, arrays.items[i].name);
        if (input && input->rank > 0 && input->shape[0] > 0)
            return input->shape[0];
    }
    return 0;
}

static void size_batches(cli_data *data, int64_t wanted, int64_t fixed)
{
    if (fixed && wanted && wanted != fixed)
        cli_fail(TENON_INVALID_ARGUMENT,
                 "the model fixes the batch size at %" PRId64 ", so it cannot be %" PRId64
                 "; export it with a dynamic first axis",
                 fixed, wanted);
    data->batch_size = wanted ? wanted : fixed ? fixed : DEFAULT_BATCH_SIZE;
    int64_t rest = data->rows % data->batch_size;
    data->batches_per_epoch = data->rows / data->batch_size + (rest && !fixed);
    if (!data->batches_per_epoch)
        cli_fail(TENON_INVALID_ARGUMENT,
                 "\"%s\" has %" PRId64 " rows, too few for the model's fixed batch of %" PRId64,
                 data->paths[0], data->rows, fixed);
    if (rest && fixed)
        cli_note("the model fixes the batch size at %" PRId64 ", so each pass over \"%s\" leaves out %" PRId64
                 " of its rows",
                 fixed, data->paths[0], rest);
}

static size_t row_bytes(const tenon_tensor *array)
{
    return (size_t)cli_element_count(array->rank - 1, array->shape + 1) * tenon_dtype_size(array->dtype);
}

/* A scalar goes whole into every batch. */
static tenon_tensor make_room(const tenon_tensor *array, int64_t rows)
{
    int64_t *shape = CLI_NEW(int64_t, (size_t)array->rank);
    for (int axis = 0; axis < array->rank; axis++)
        shape[axis] = array->shape[axis];
    void *elements = array->rank ? CLI_NEW(char, row_bytes(array) * (size_t)rows) : array->data;
    return (tenon_tensor){array->name, array->dtype, array->rank, shape, .data = elements};
}

cli_data cli_load_data(const tenon_model *model, cli_words files, const char *target, int64_t batch_size)
{
    size_t most = files.count + cli_input_count(model) + 1;
    cli_data data = {.arrays.items = CLI_NEW(tenon_tensor, most),
                     .paths = CLI_NEW(const char *, most),
                     .ordered_epoch = -1,
                     .batch.items = CLI_NEW(tenon_tensor, most)};
    for (size_t i = 0; i < files.count; i++)
        load_word(&data, model, files.items[i], target);
    data.batch.count = data.arrays.count;
    data.rows = count_rows(&data);
    size_batches(&data, batch_size, fixed_batch_size(model, data.arrays));
    int64_t most_rows = data.batch_size < data.rows ? data.batch_size : data.rows;
    for (size_t i = 0; i < data.batch.count; i++)
        data.batch.items[i] = make_room(&data.arrays.items[i], most_rows);
    return data;
}

/* ---- Checking ---- */

static void check_array(const tenon_tensor *array, const char *path, const tenon_value_info *input)
{
    if (input->dtype != TENON_UNDEFINED && array->dtype != input->dtype)
        cli_fail(TENON_INVALID_ARGUMENT,
                 "\"%s\" holds %s, but input \"%s\" takes %s; convert it with astype, and save it again",
                 path, tenon_dtype_name(array->dtype), input->name, tenon_dtype_name(input->dtype));
    if (input->rank < 0)
        return;
    bool fits = array->rank == input->rank;
    const char *wanted = input->rank ? "rows" : "";
    for (int axis = 1; axis < input->rank; axis++) {
        int64_t size = input->shape[axis];
        fits = fits && (size < 0 || size == array->shape[axis]);
        wanted = size < 0 ? cli_format("%s, any", wanted) : cli_format("%s, %" PRId64, wanted, size);
    }
    if (!fits)
        cli_fail(TENON_INVALID_ARGUMENT, "\"%s\" has the shape %s, but input \"%s\" needs [%s]", path,
                 cli_shape_text(array->rank, array->shape), input->name, wanted);
}

static const tenon_value_info *find_input(const tenon_model *model, const tenon_trainer *trainer,
                                          const char *name)
{
    const tenon_value_info *input;
    for (size_t i = 0; (input = tenon_trainer_input(trainer, i)); i++) {
        if (strcmp(input->name, name) == 0)
            return input;
    }
    return cli_find_input(model, name);
}

void cli_check_data(const cli_data *data, const tenon_model *model, const tenon_trainer *trainer,
                    const char *flag)
{
    const tenon_value_info *input;
    const char *missing = "";
    for (size_t i = 0; (input = tenon_trainer_input(trainer, i)); i++) {
        if (!cli_find_tensor(data->arrays, input->name))
            missing = cli_format("%s %s%s=FILE", missing, flag, input->name);
    }
    for (size_t i = 0; i < data->arrays.count; i++) {
        const tenon_tensor *array = &data->arrays.items[i];
        if (!(input = find_input(model, trainer, array->name)))
            cli_fail(TENON_INVALID_ARGUMENT, "the model has no input \"%s\"; %s%s", array->name,
                     *missing ? "it still needs"
                              : "to compare an output with it, give --criterion and --target",
                     missing);
        check_array(array, data->paths[i], input);
    }
    if (*missing)
        cli_fail(TENON_INVALID_ARGUMENT, "some inputs have no data; add%s", missing);
}

/* ---- Batches ---- */

struct cli_row {
    uint64_t key;
    int64_t index;
};

/* SplitMix64's step, which maps no two numbers to one, so the rows' keys never tie. */
static uint64_t mix(uint64_t bits)
{
    bits += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static int compare_keys(const void *left, const void *right)
{
    uint64_t a = ((const cli_row *)left)->key, b = ((const cli_row *)right)->key;
    return (a > b) - (a < b);
}

static void shuffle(cli_data *data, int64_t epoch)
{
    if (!data->order)
        data->order = CLI_NEW(cli_row, (size_t)data->rows);
    uint64_t stream = mix(mix(data->seed) + (uint64_t)epoch);
    for (int64_t row = 0; row < data->rows; row++)
        data->order[row] = (cli_row){mix(stream + (uint64_t)row), row};
    qsort(data->order, (size_t)data->rows, sizeof *data->order, compare_keys);
    data->ordered_epoch = epoch;
}

int64_t cli_fill_batch(cli_data *data, int64_t number)
{
    int64_t epoch = number / data->batches_per_epoch;
    int64_t first = number % data->batches_per_epoch * data->batch_size;
    int64_t rows = data->rows - first < data->batch_size ? data->rows - first : data->batch_size;
    if (data->shuffles && epoch != data->ordered_epoch)
        shuffle(data, epoch);
    for (size_t i = 0; i < data->arrays.count; i++) {
        const tenon_tensor *array = &data->arrays.items[i];
        tenon_tensor *part = &data->batch.items[i];
        if (array->rank == 0)
            continue;
        ((int64_t *)part->shape)[0] = rows;
        size_t bytes = row_bytes(array);
        for (int64_t row = 0; row < rows; row++) {
            int64_t source = data->shuffles ? data->order[first + row].index : first + row;
            memcpy((char *)part->data + (size_t)row * bytes, (char *)array->data + (size_t)source * bytes,
                   bytes);
        }
    }
    return rows;
}
