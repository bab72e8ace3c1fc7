/* A product once it has been divided into blocks. */
#ifndef TN_DEVICE_CPU_ISA_PRODUCT_JOB_H
#define TN_DEVICE_CPU_ISA_PRODUCT_JOB_H

#include "device/cpu/isa/product.h"

#define tn_compute_product_block TN_FOR_ISA(tn_compute_product_block)

/* A tall product's rows are located this many at a time. */
#define LOCATED_ROWS (8 * TILE_ROWS)

/* The order in which a block is summed. All but the first are for packed weights. */
typedef enum product_order { BY_STRIPS, STREAMED, BY_PANELS, TALL } product_order;

typedef struct product_job {
    const tn_product *product;
    product_order order;
    int64_t row_blocks, column_blocks;
    bool rows_lead;
    bool is_plain;        /* the result has a plain finish */
    int64_t depth;        /* of a step */
    int64_t sums_stride;  /* between rows */
    int64_t panel_stride; /* between the panels of a step */
    tn_rooms rooms;
    int64_t sums, gathered, a_copy, panels; /* offsets in a worker's room */
} product_job;

static inline int64_t result_pitch(const tn_product *p)
{
    return p->items_are_side_by_side ? p->items * p->n : p->n;
}

/* Sums a block, and delivers it. */
void tn_compute_product_block(const product_job *job, const tn_product_block *block, int worker);

#endif
