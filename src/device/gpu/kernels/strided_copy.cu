/* Copies `count` elements of a tensor with any strides, from the `first` in row-major order, to dense
 * memory. One kernel serves every shape and type. */

constexpr int MAX_RANK = 16;

struct parameters {
    const void *from;
    void *to;
    i64 first, count;
    i64 gap; /* elements to skip in the destination after each run of the last axis */
    i32 element_bytes, rank;
    i64 extents[MAX_RANK], strides[MAX_RANK];
};

template <class Word> DEVICE void copy_element(const parameters &p, i64 from, i64 to)
{
    ((Word *)p.to)[to] = ((const Word *)p.from)[from];
}

extern "C" __global__ void KERNEL(const parameters *block)
{
    const parameters &p = take_arguments(block);
    for (count_t point = first_point(); point < (count_t)p.count; point += point_step()) {
        count_t rest = p.first + point;
        i64 offset = 0;
        for (int axis = p.rank - 1; axis >= 0; axis--)
            offset += take_coordinate(rest, p.extents[axis]) * p.strides[axis];
        i64 place = p.gap ? point + point / p.extents[p.rank - 1] * p.gap : point;
        switch (p.element_bytes) {
        case 1: copy_element<u8>(p, offset, place); break;
        case 2: copy_element<u16>(p, offset, place); break;
        case 4: copy_element<u32>(p, offset, place); break;
        default: copy_element<u64>(p, offset, place);
        }
    }
}
