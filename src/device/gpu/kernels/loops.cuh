/* Sharing points among threads, and checks of indices. */

DEVICE count_t first_point()
{
    return (count_t)blockIdx.x * blockDim.x + threadIdx.x;
}

DEVICE count_t point_step()
{
    return (count_t)gridDim.x * blockDim.x;
}

/* Takes the innermost coordinate off a point's number. */
DEVICE index_t take_coordinate(count_t &rest, count_t extent)
{
    count_t coordinate = rest % extent;
    rest /= extent;
    return (index_t)coordinate;
}

/* The first index that was out of range since the host last looked. */
struct fault {
    u32 happened;
    i32 site;
    i64 index, limit;
};

DEVICE i64 check_index(i64 index, i64 limit, bool wraps, fault *record, i64 site)
{
    i64 wrapped = wraps && index < 0 ? index + limit : index;
    if ((u64)wrapped < (u64)limit)
        return wrapped;
    if (atomicCAS(&record->happened, 0u, 1u) == 0) {
        record->site = (i32)site;
        record->index = index;
        record->limit = limit;
    }
    return 0;
}
