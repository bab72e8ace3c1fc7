#include "passes/indexing.h"

tn_layout tn_dense_layout(tn_sizes *sizes, int rank, const tn_size *dims)
{
    tn_layout layout = {.shape.rank = rank, .offset = sizes->zero};
    tn_size stride = sizes->one;
    for (int axis = rank - 1; axis >= 0; axis--) {
        layout.shape.dims[axis] = tn_size_resolve(sizes, dims[axis]);
        layout.strides[axis] = stride;
        stride = tn_size_multiply(sizes, stride, dims[axis]);
    }
    return layout;
}

tn_layout tn_view_layout(tn_sizes *sizes, tn_value view)
{
    tn_view map = tn_view_of(view);
    tn_layout source = tn_dense_layout(sizes, view->inputs[0]->rank, view->inputs[0]->dims);
    tn_layout layout = {.shape = map.shape, .offset = sizes->zero};
    for (int axis = 0; axis < source.shape.rank; axis++)
        layout.offset = tn_size_add(sizes, layout.offset,
                                    tn_size_multiply(sizes, map.starts[axis], source.strides[axis]));
    for (int axis = 0; axis < view->rank; axis++) {
        int from = map.source_axes[axis];
        layout.strides[axis] = from == TN_BROADCAST
                                   ? sizes->zero
                                   : tn_size_multiply(sizes, map.steps[axis], source.strides[from]);
        layout.backwards |= map.steps[axis]->high < 0 ? TN_AXIS(axis) : 0;
    }
    return layout;
}

tn_index tn_counting_index(tn_sizes *sizes, const tn_loops *loops, uint32_t chosen)
{
    tn_index index = {.position.offset = sizes->zero};
    tn_size stride = sizes->one;
    for (int loop = loops->count - 1; loop >= 0; loop--) {
        bool counts = (chosen >> loop & 1) && loops->extents[loop] != sizes->one;
        index.position.strides[loop] = counts ? stride : sizes->zero;
        if (counts)
            stride = tn_size_multiply(sizes, stride, loops->extents[loop]);
    }
    return index;
}

/* Drops axes of size 1, and joins neighbours that the layout keeps together. Fewer axes need fewer splits. */
static tn_layout coalesce(tn_sizes *sizes, const tn_layout *layout)
{
    tn_layout joined = {.offset = layout->offset};
    for (int axis = 0; axis < layout->shape.rank; axis++) {
        tn_size size = tn_size_resolve(sizes, layout->shape.dims[axis]), stride = layout->strides[axis];
        int last = joined.shape.rank - 1;
        if (size == sizes->one)
            continue;
        if (last >= 0 && joined.strides[last] == tn_size_multiply(sizes, stride, size))
            size = tn_size_multiply(sizes, size, joined.shape.dims[last]);
        else
            last = joined.shape.rank++;
        joined.shape.dims[last] = size;
        joined.strides[last] = stride;
        joined.backwards |= (layout->backwards >> axis & 1) << last;
    }
    return joined;
}

/* The range of one axis's coordinate over all points. */
typedef struct reach {
    tn_size lowest, highest;
} reach;

/* A loop that moves by `step` along an axis of `size` runs on into the axis outside it if it covers that
 * size several times over. Returns how many trips fill the axis once, or NULL. */
static tn_size trips_per_lap(tn_sizes *sizes, tn_size extent, tn_size step, tn_size size)
{
    tn_size trips = tn_size_exact_quotient(sizes, size, step);
    return trips && trips != extent && trips != sizes->one && tn_size_exact_quotient(sizes, extent, trips)
               ? trips
               : NULL;
}

bool tn_follow_layout(tn_sizes *sizes, const tn_loops *loops, const tn_layout *whole, tn_index *index,
                      tn_obstacle *obstacle)
{
    tn_layout layout = coalesce(sizes, whole);
    tn_layout dense = tn_dense_layout(sizes, layout.shape.rank, layout.shape.dims);
    tn_index place = {.position.offset = layout.offset};
    reach reaches[TN_MAX_RANK] = {0};
    tn_size rest = index->position.offset;
    for (int axis = 0; axis < layout.shape.rank; axis++) {
        tn_size start = tn_size_long_divide(sizes, rest, dense.strides[axis], &rest);
        reaches[axis] = (reach){start, start};
        place.position.offset =
            tn_size_add(sizes, place.position.offset, tn_size_multiply(sizes, start, layout.strides[axis]));
    }

    for (int loop = 0; loop < loops->count; loop++) {
        place.position.strides[loop] = sizes->zero;
        if (index->position.strides[loop] == sizes->zero || layout.shape.rank == 0)
            continue;
        bool backwards = index->backwards >> loop & 1;
        tn_size magnitude = tn_size_times(sizes, index->position.strides[loop], backwards ? -1 : 1), step;
        int axis = 0;
        while (!(step = tn_size_exact_quotient(sizes, magnitude, dense.strides[axis])))
            axis++; /* the last stride is 1 */
        tn_size trips =
            axis ? trips_per_lap(sizes, loops->extents[loop], step, layout.shape.dims[axis]) : NULL;
        if (trips) {
            *obstacle = (tn_obstacle){loop, trips};
            return false;
        }
        step = tn_size_times(sizes, step, backwards ? -1 : 1);
        tn_size *end = backwards ? &reaches[axis].lowest : &reaches[axis].highest;
        *end = tn_size_add(sizes, *end,
                           tn_size_multiply(sizes, step, tn_size_plus(sizes, loops->extents[loop], -1)));
        place.position.strides[loop] = tn_size_multiply(sizes, step, layout.strides[axis]);
        place.backwards |= (uint32_t)(backwards != (layout.backwards >> axis & 1)) << loop;
    }

    /* The coordinates add up to the flat index, so they are the right ones if none carries into the next. */
    for (int axis = 1; axis < layout.shape.rank; axis++) {
        if (!tn_size_at_most(sizes, sizes->zero, reaches[axis].lowest) ||
            (reaches[axis].highest != sizes->zero &&
             !tn_size_at_most(sizes, tn_size_plus(sizes, reaches[axis].highest, 1),
                              layout.shape.dims[axis]))) {
            *obstacle = (tn_obstacle){-1, NULL};
            return false;
        }
    }
    *index = place;
    return true;
}

bool tn_split_loop(tn_sizes *sizes, tn_loops *loops, const tn_obstacle *obstacle)
{
    int loop = obstacle->loop;
    if (loop < 0 || loops->count == TN_MAX_LOOPS)
        return false;
    for (int i = loops->count++; i > loop; i--)
        loops->extents[i] = loops->extents[i - 1];
    loops->extents[loop] = tn_size_exact_quotient(sizes, loops->extents[loop], obstacle->inner_extent);
    loops->extents[loop + 1] = obstacle->inner_extent;
    uint32_t up_to_it = (2u << loop) - 1;
    loops->reduced = (loops->reduced & up_to_it) | (loops->reduced >> loop << (loop + 1));
    return true;
}

bool tn_same_position(int loop_count, const tn_position *a, const tn_position *b)
{
    return a->offset == b->offset &&
           memcmp(a->strides, b->strides, (size_t)loop_count * sizeof(tn_size)) == 0;
}
