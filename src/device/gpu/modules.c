/* Finding, compiling and loading kernels.
 *
 * A kernel's key is a digest of its source and of the compiler's identity. Starting NVRTC on a program
 * costs several times what a small kernel does, so the missing kernels are compiled in a few batches, one
 * to a thread. The lock is held throughout, so that threads which need one kernel compile it once. */
#include "device/gpu/modules.h"

#include <stdio.h>

#include "base/integer.h"
#include "base/threads.h"
#include "device/gpu/disk_cache.h"

/* NVRTC gains nothing from more threads than this. */
#define MAX_BATCHES 4
#define KERNELS_WORTH_A_BATCH 4

#define BUCKET_COUNT 256

/* Modules that no plan holds stay loaded up to this many, since the next plan often wants the same. */
#define MOST_IDLE_MODULES 32

/* A kernel under its key, or a module under the digest of its image. */
typedef struct entry {
    struct entry *next;
    tn_digest digest;

    CUfunction function;
    struct entry *home; /* the function's module */

    CUmodule module;
    int hold_count;
    uint64_t idle_since;
} entry;

typedef struct hold {
    struct hold *next;
    const tn_arena *holder;
    entry *module;
} hold;

struct tn_gpu_modules {
    pthread_mutex_t mutex;
    tn_gpu_compiler compiler;
    tn_disk_cache disk;
    entry *buckets[BUCKET_COUNT];
    hold *holds;
    uint64_t release_count;
};

typedef struct batch {
    tn_text source;
    TN_LIST(entry *) kernels;
    tn_gpu_image image;
    tenon_status status;
    tenon_error error;
} batch;

/* One call of tn_gpu_load_kernels(). */
typedef struct loading {
    tn_gpu *gpu;
    const tn_arena *holder;
    tn_gpu_kernel *const *kernels;
    int count;
    tn_index_width width;
    tn_arena arena;
    entry **entries; /* for each of `kernels` */
    int batch_count;
    batch batches[MAX_BATCHES];
} loading;

typedef struct kernel_name {
    char text[48];
} kernel_name;

static kernel_name name_of(const entry *kernel)
{
    kernel_name name;
    snprintf(name.text, sizeof name.text, "tenon_%.32s", tn_digest_hex(kernel->digest).text);
    return name;
}

/* The entry for a digest, which is empty if it is new. NULL if memory has run out. */
static entry *entry_for(struct tn_gpu_modules *modules, tn_digest digest)
{
    entry **link = &modules->buckets[digest.bytes[0] % BUCKET_COUNT];
    while (*link && memcmp(&(*link)->digest, &digest, sizeof digest) != 0)
        link = &(*link)->next;
    if (!*link && (*link = tn_allocate_zeroed(sizeof **link)))
        (*link)->digest = digest;
    return *link;
}

static CUresult load_module(tn_gpu *gpu, entry *module, const void *image)
{
    CUmodule loaded;
    CUresult result = gpu->cuda.cuModuleLoadData(&loaded, image);
    if (result == CUDA_SUCCESS)
        module->module = loaded;
    return result;
}

static CUresult find_function(tn_gpu *gpu, entry *kernel, entry *module)
{
    CUfunction function;
    CUresult result = gpu->cuda.cuModuleGetFunction(&function, module->module, name_of(kernel).text);
    if (result == CUDA_SUCCESS) {
        kernel->function = function;
        kernel->home = module;
    }
    return result;
}

static bool load_from_disk(tn_gpu *gpu, entry *kernel)
{
    const tn_disk_cache *disk = &gpu->modules->disk;
    tn_digest digest;
    entry *module =
        tn_disk_cache_find_kernel(disk, kernel->digest, &digest) ? entry_for(gpu->modules, digest) : NULL;
    if (!module)
        return false;
    tn_file file;
    if (!module->module && tn_disk_cache_map_module(disk, digest, &file)) {
        load_module(gpu, module, file.bytes);
        tn_file_unmap(&file);
    }
    return module->module && find_function(gpu, kernel, module) == CUDA_SUCCESS;
}

static void add_to_batch(tn_arena *arena, batch *to, entry *kernel, const char *source)
{
    if (to->kernels.count == 0) {
        to->source.arena = arena;
        tn_print(&to->source, "%s", TN_GPU_PRELUDE);
    }
    kernel_name name = name_of(kernel);
    tn_print(&to->source, "#define KERNEL %s\nnamespace of_%s {\n%s}\n#undef KERNEL\n", name.text, name.text,
             source);
    TN_PUSH(arena, &to->kernels, kernel);
}

/* Finds what can be found, and deals the rest into batches. Raises in the loading's own arena. */
static void gather_batches(void *argument)
{
    loading *job = argument;
    struct tn_gpu_modules *modules = job->gpu->modules;
    tn_map seen = {0};
    TN_LIST(int) missing = {0};
    job->entries = TN_NEW(&job->arena, entry *, job->count);
    for (int i = 0; i < job->count; i++) {
        const char *source = job->kernels[i]->source;
        if ((job->entries[i] = tn_map_get_name(&seen, source)))
            continue;
        entry *kernel = entry_for(modules, tn_digest_extend(modules->compiler.identity[job->width], source));
        if (!kernel)
            tn_raise(&job->arena, TENON_OUT_OF_MEMORY, "out of memory");
        tn_map_put_name(&job->arena, &seen, source, kernel);
        job->entries[i] = kernel;
        if (!kernel->function && !load_from_disk(job->gpu, kernel))
            TN_PUSH(&job->arena, &missing, i);
    }

    job->batch_count =
        (int)tn_min(tn_divide_up(missing.count, KERNELS_WORTH_A_BATCH), tn_min(MAX_BATCHES, tn_core_count()));
    for (int i = 0; i < missing.count; i++)
        add_to_batch(&job->arena, &job->batches[i % job->batch_count], job->entries[missing.items[i]],
                     job->kernels[missing.items[i]]->source);
}

static void compile_batch(void *argument, int64_t index, int worker)
{
    (void)worker;
    loading *job = argument;
    batch *own = &job->batches[index];
    own->status = tn_gpu_compile(&job->gpu->modules->compiler, tn_text_string(&own->source), job->width,
                                 &own->image, &own->error);
}

static tenon_status load_batch(tn_gpu *gpu, const batch *compiled, tenon_error *error)
{
    if (compiled->status != TENON_OK)
        return tn_error(error, compiled->status, "%s", compiled->error.message);
    const tn_gpu_image *image = &compiled->image;
    const tn_disk_cache *disk = &gpu->modules->disk;
    const char *action = "load kernels on the GPU";
    entry *module = entry_for(gpu->modules, tn_sha256(image->bytes, image->size));
    if (!module)
        return tn_out_of_memory(error);
    if (!module->module)
        TN_CHECK(tn_cuda_check(&gpu->cuda, load_module(gpu, module, image->bytes), action, error));
    bool kept = tn_disk_cache_add_module(disk, module->digest, image->bytes, image->size);
    for (int i = 0; i < compiled->kernels.count; i++) {
        entry *kernel = compiled->kernels.items[i];
        TN_CHECK(tn_cuda_check(&gpu->cuda, find_function(gpu, kernel, module), action, error));
        if (kept)
            tn_disk_cache_add_kernel(disk, kernel->digest, module->digest);
    }
    return TENON_OK;
}

static tenon_status add_hold(struct tn_gpu_modules *modules, const tn_arena *holder, entry *module,
                             tenon_error *error)
{
    hold *own = modules->holds;
    while (own && (own->holder != holder || own->module != module))
        own = own->next;
    if (own)
        return TENON_OK;
    if (!(own = tn_allocate(sizeof *own)))
        return tn_out_of_memory(error);
    *own = (hold){modules->holds, holder, module};
    modules->holds = own;
    module->hold_count++;
    return TENON_OK;
}

static tenon_status load_all(loading *job, tenon_error *error)
{
    TN_CHECK(tn_try(&job->arena, gather_batches, job, error));
    if (job->batch_count > 0) {
        tn_thread_pool *threads;
        TN_CHECK(tn_thread_pool_create(job->batch_count, &threads, error));
        tn_parallel_for(threads, job->batch_count, compile_batch, job);
        tn_thread_pool_free(threads);
    }
    for (int i = 0; i < job->batch_count; i++)
        TN_CHECK(load_batch(job->gpu, &job->batches[i], error));
    for (int i = 0; i < job->count; i++) {
        TN_CHECK(add_hold(job->gpu->modules, job->holder, job->entries[i]->home, error));
        job->kernels[i]->function = job->entries[i]->function;
    }
    return TENON_OK;
}

tenon_status tn_gpu_load_kernels(tn_gpu *gpu, const tn_arena *holder, tn_gpu_kernel *const *kernels,
                                 int count, tn_index_width width, tenon_error *error)
{
    TN_CHECK(tn_gpu_enter(gpu, error));
    loading job = {gpu, holder, kernels, count, width};
    pthread_mutex_lock(&gpu->modules->mutex);
    tenon_status status = load_all(&job, error);
    pthread_mutex_unlock(&gpu->modules->mutex);
    for (int i = 0; i < MAX_BATCHES; i++)
        tn_free(job.batches[i].image.bytes);
    tn_arena_free(&job.arena);
    tn_gpu_leave(gpu);
    return status;
}

/* ---- Unloading ---- */

static void drop_holds(struct tn_gpu_modules *modules, const tn_arena *holder)
{
    for (hold **link = &modules->holds, *own; (own = *link);) {
        if (own->holder != holder) {
            link = &own->next;
            continue;
        }
        own->module->hold_count--;
        own->module->idle_since = ++modules->release_count;
        *link = own->next;
        tn_free(own);
    }
}

/* The module that has been idle for longest, if more than `kept_count` are. */
static entry *find_excess(const struct tn_gpu_modules *modules, int kept_count)
{
    entry *stalest = NULL;
    for (int i = 0; i < BUCKET_COUNT; i++) {
        for (entry *own = modules->buckets[i]; own; own = own->next) {
            if (!own->module || own->hold_count)
                continue;
            kept_count--;
            stalest = stalest && stalest->idle_since <= own->idle_since ? stalest : own;
        }
    }
    return kept_count < 0 ? stalest : NULL;
}

/* Also drops the module's kernels, and entries that a failure left empty. */
static void unload(tn_gpu *gpu, entry *module)
{
    gpu->unloaded_count++;
    gpu->cuda.cuModuleUnload(module->module);
    for (int i = 0; i < BUCKET_COUNT; i++) {
        for (entry **link = &gpu->modules->buckets[i], *own; (own = *link);) {
            if (own != module && (own->module || (own->home && own->home != module))) {
                link = &own->next;
                continue;
            }
            *link = own->next;
            if (own != module)
                tn_free(own);
        }
    }
    tn_free(module);
}

static void let_go(tn_gpu *gpu, const tn_arena *holder, int kept_count)
{
    pthread_mutex_lock(&gpu->modules->mutex);
    if (holder)
        drop_holds(gpu->modules, holder);
    if (tn_gpu_enter(gpu, NULL) == TENON_OK) {
        for (entry *module; (module = find_excess(gpu->modules, kept_count));)
            unload(gpu, module);
        tn_gpu_leave(gpu);
    }
    pthread_mutex_unlock(&gpu->modules->mutex);
}

void tn_gpu_forget(tn_device *device, const tn_arena *arena)
{
    let_go((tn_gpu *)device, arena, MOST_IDLE_MODULES);
}

void tn_gpu_trim(tn_device *device)
{
    let_go((tn_gpu *)device, NULL, 0);
}

/* ---- Opening and closing ---- */

tenon_status tn_gpu_open_modules(tn_gpu *gpu, tenon_error *error)
{
    struct tn_gpu_modules *modules = gpu->modules = tn_allocate_zeroed(sizeof *modules);
    if (!modules)
        return tn_out_of_memory(error);
    pthread_mutex_init(&modules->mutex, NULL);
    tn_disk_cache_open(&modules->disk);
    return tn_gpu_start_compiler(&modules->compiler, &gpu->cuda, gpu->architecture, gpu->own_architecture,
                                 error);
}

void tn_gpu_close_modules(tn_gpu *gpu)
{
    struct tn_gpu_modules *modules = gpu->modules;
    if (!modules)
        return;
    drop_holds(modules, NULL);
    bool entered = tn_gpu_enter(gpu, NULL) == TENON_OK;
    for (int i = 0; i < BUCKET_COUNT; i++) {
        for (entry *next = modules->buckets[i], *old; (old = next); tn_free(old)) {
            next = old->next;
            if (old->module && entered)
                gpu->cuda.cuModuleUnload(old->module);
        }
    }
    if (entered)
        tn_gpu_leave(gpu);
    pthread_mutex_destroy(&modules->mutex);
    tn_free(modules);
    gpu->modules = NULL;
}
