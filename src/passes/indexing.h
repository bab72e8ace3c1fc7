/* Following a kernel's loops down through views.
 *
 * Fusion tracks which element of a node is needed as one flat, row-major index that is affine in the
 * loops. Elementwise nodes and reshapes leave that index alone. A view needs it taken apart into
 * coordinates, which is possible without division if every loop moves along just one axis. Where one does
 * not, splitting it in two often helps; failing that, the view has to be stored. */
#ifndef TN_PASSES_INDEXING_H
#define TN_PASSES_INDEXING_H

#include "passes/kernel.h"

typedef struct tn_loops {
    int count;
    tn_size extents[TN_MAX_LOOPS];
    uint32_t reduced; /* a bit for each loop */
} tn_loops;

typedef struct tn_index {
    tn_position position;
    uint32_t backwards; /* the loops whose strides are negative, which sizes from data cannot tell us */
} tn_index;

/* Where the elements of a shape lie: offset + Σ strides[axis] · coordinate[axis]. */
typedef struct tn_layout {
    tn_shape shape;
    tn_size offset;
    tn_size strides[TN_MAX_RANK];
    tn_axes backwards;
} tn_layout;

tn_layout tn_dense_layout(tn_sizes *sizes, int rank, const tn_size *dims);

/* Where the elements of a view lie in its source, taken as dense. */
tn_layout tn_view_layout(tn_sizes *sizes, tn_value view);

/* The index that counts through the points of the chosen loops in order, and ignores the others. */
tn_index tn_counting_index(tn_sizes *sizes, const tn_loops *loops, uint32_t chosen);

/* Why an index could not be followed: `loop` must be split so that its inner part has this extent, or, if
 * `loop` is negative, no split would help. */
typedef struct tn_obstacle {
    int loop;
    tn_size inner_extent;
} tn_obstacle;

/* Turns a flat index over the layout's shape into the place where that element lies. */
bool tn_follow_layout(tn_sizes *sizes, const tn_loops *loops, const tn_layout *layout, tn_index *index,
                      tn_obstacle *obstacle);

/* False if the obstacle is not a split, or there is no room for another loop. */
bool tn_split_loop(tn_sizes *sizes, tn_loops *loops, const tn_obstacle *obstacle);

bool tn_same_position(int loop_count, const tn_position *a, const tn_position *b);

#endif
