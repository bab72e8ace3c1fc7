/* The forms that one loop kernel can take, each compiled apart, and the choice among them for a run. */
#ifndef TN_DEVICE_GPU_LOOP_FORM_H
#define TN_DEVICE_GPU_LOOP_FORM_H

#include "device/gpu/gpu.h"
#include "device/gpu/loop_study.h"

/* The most blocks that every GPU with clusters can put in one. */
#define TN_GPU_CLUSTER_LOG2 3

typedef enum tn_gpu_method {
    /* With nothing reduced, a thread takes */
    TN_BY_POINTS,
    TN_BY_PACKS,

    /* A row is */
    TN_STREAMED, /* read again by each pass, and may be split among blocks */
    TN_RESIDENT, /* read once, into the registers of a block */
    TN_CLUSTERED /* read once, into those of a cluster of blocks */
} tn_gpu_method;

typedef struct tn_gpu_form {
    tn_gpu_method method;
    bool is_peeled;       /* as in the study, but also for the buffers of the run */
    uint32_t out_of_step; /* likewise */
} tn_gpu_form;

/* A kernel's loops in one run. With nothing reduced, the rows are the lines of the innermost loop. */
typedef struct tn_gpu_nest {
    int64_t rows, length;   /* -1 if there are too many */
    bool rows_are_adjacent; /* the next row is nearer in memory than a row's next element */
} tn_gpu_nest;

/* As `row_team` in kernels/rows.cuh. */
typedef struct tn_gpu_team {
    uint32_t size_log2, spacing_log2;
} tn_gpu_team;

/* How rows are dealt to threads. */
typedef struct tn_gpu_sharing {
    tn_gpu_team team;
    uint32_t parts_log2; /* the blocks that share a row */
} tn_gpu_sharing;

/* With no `frame`, these two take the sizes for which the plan was compiled, and aligned buffers. */
tn_gpu_nest tn_gpu_measure_nest(const tn_kernel *kernel, const tn_frame *frame);
tn_gpu_form tn_gpu_choose_form(const tn_gpu_study *study, const tn_gpu_nest *nest, int architecture,
                               const tn_frame *frame);

/* Whether the buffers of a run are aligned as a study with packs supposes. */
bool tn_gpu_buffers_keep_step(const tn_gpu_study *study, const tn_frame *frame);

tn_gpu_sharing tn_gpu_share_rows(const tn_gpu *gpu, const tn_gpu_study *study, const tn_gpu_nest *nest,
                                 tn_gpu_method method);

/* Grids, like teams, change only now and then as a size grows, so that a recorded launch lasts. */
tn_gpu_grid tn_gpu_grid_for_points(const tn_gpu_study *study, const tn_gpu_nest *nest, tn_gpu_form form);
tn_gpu_grid tn_gpu_grid_for_rows(const tn_gpu *gpu, const tn_gpu_nest *nest, tn_gpu_team team,
                                 uint32_t parts_log2);

#endif
