/* What a GPU has learnt by trying: which problems cuDNN takes, and under the option "tune", which of several
 * methods is fastest. All its threads share one answer to each question, and so compute the same bits. */
#ifndef TN_DEVICE_GPU_CHOICES_H
#define TN_DEVICE_GPU_CHOICES_H

#include "device/gpu/gpu.h"

typedef enum tn_gpu_topic {
    TN_CUDNN_ANSWER,
    TN_BLAS_ALGORITHM,
    TN_CONVOLUTION_METHOD,
    TN_TOPIC_COUNT
} tn_gpu_topic;

/* `problem` is compared bytewise, also between processes, so it holds no padding and no addresses. */
typedef struct tn_gpu_question {
    tn_gpu_topic topic;
    const void *problem;
    size_t bytes;
} tn_gpu_question;

typedef struct tn_gpu_choice {
    int number;
    size_t working_bytes;
} tn_gpu_choice;

tenon_status tn_gpu_open_choices(tn_gpu *gpu, tenon_error *error);
void tn_gpu_close_choices(tn_gpu *gpu);

bool tn_gpu_recall(tn_gpu *gpu, tn_gpu_question question, tn_gpu_choice *out_choice);

/* If another thread was quicker, its choice stays, and replaces `*choice`. */
tenon_status tn_gpu_remember(tn_gpu *gpu, tn_gpu_question question, tn_gpu_choice *choice,
                             tenon_error *error);

typedef struct tn_gpu_contest {
    tn_gpu_question question;
    int count;

    /* Queues one of the methods. It writes `result_bytes` at `result`, and nothing that the run needs. */
    tenon_status (*queue)(tn_gpu_stream *stream, const void *closure, int method, CUdeviceptr result,
                          tenon_error *error);
    const void *closure;
    int64_t result_bytes;
} tn_gpu_contest;

/* From memory, else from the disk cache, else by waiting for the stream and timing each method. Only method 0
 * must work. */
tenon_status tn_gpu_find_fastest(tn_gpu_stream *stream, const tn_gpu_contest *contest, int *out_method,
                                 tenon_error *error);

#endif
