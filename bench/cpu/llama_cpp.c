/* The few calls of llama.cpp that the benchmark makes. Its structs change from one version to the
 * next, so this is compiled against the installed header. */
#include <llama.h>
#include <string.h>

static void log_errors(enum ggml_log_level level, const char *text, void *unused)
{
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR)
        fputs(text, stderr);
}

/* Returns NULL on failure. Nothing is freed, as the process ends with the measurement. */
struct llama_context *open_model(const char *path, const char *back_ends, int threads, int length)
{
    static ggml_backend_dev_t no_gpus[] = {NULL};
    llama_log_set(log_errors, NULL);
    ggml_backend_load_all_from_path(back_ends);
    llama_backend_init();

    struct llama_model_params model_options = llama_model_default_params();
    model_options.devices = no_gpus;
    model_options.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(path, model_options);

    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = length;
    options.n_threads = options.n_threads_batch = threads;
    return model ? llama_init_from_model(model, options) : NULL;
}

int vocabulary_size(struct llama_context *context)
{
    return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
}

/* Appends tokens to the cache, and gives the last one's logits. */
bool decode(struct llama_context *context, llama_token *tokens, int count, float *logits)
{
    if (llama_decode(context, llama_batch_get_one(tokens, count)) != 0)
        return false;
    memcpy(logits, llama_get_logits_ith(context, -1), vocabulary_size(context) * sizeof *logits);
    return true;
}

bool shorten_cache(struct llama_context *context, int length)
{
    return llama_memory_seq_rm(llama_get_memory(context), 0, length, -1);
}
