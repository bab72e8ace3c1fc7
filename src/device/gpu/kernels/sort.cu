/* One pass of a sort. The lines before this file give `element`, `key_bits`, THREADS and TILE.
 *
 * Each element becomes a key that is smaller the earlier it belongs. Its place settles ties, so no two
 * entries of a row are equal, and any way of sorting them keeps equal elements in order. */

struct alignas(sizeof(key_bits) + sizeof(count_t) > 8 ? 16 : 8) entry {
    key_bits key;
    count_t place;

    DEVICE bool precedes(entry other) const
    {
        return key < other.key || (key == other.key && place < other.place);
    }
};

/* As `sorting` in sort.c. */
struct parameters {
    const element *x;
    const entry *from; /* the runs of the pass before; or null, in the first */
    entry *to;
    i64 *result;
    i64 rows, length, count, row_pitch;
    i64 covered; /* the elements of a row that each run of this pass stands for: a power of two */
    u64 flip;    /* every bit for a descending order, otherwise none */

    /* Makes an entry the `rank`th of a run. A run that covers its row is the result. */
    DEVICE void put(count_t row, count_t run, count_t rank, entry own) const
    {
        if (rank >= count)
            return;
        if (covered >= length)
            write_global(result + (row * count + rank), (i64)own.place);
        else
            to[row * row_pitch + run * min(count, covered) + rank] = own;
    }
};

DEVICE key_bits ascending_key(key_bits bits)
{
    constexpr key_bits SIGN = (key_bits)1 << (8 * sizeof(key_bits) - 1);
    if constexpr (is_same<element, u64>) {
        return bits;
    } else if constexpr (is_same<element, i64>) {
        return bits ^ SIGN;
    } else { /* floats of one sign are in the order of their bits */
        constexpr key_bits INFINITE = (key_bits)(is_same<element, f32> ? 0x7f800000 : 0x7ff0000000000000);
        key_bits magnitude = bits & (SIGN - 1);
        return magnitude > INFINITE ? SIGN + INFINITE + 1 : bits & SIGN ? SIGN - magnitude : SIGN + magnitude;
    }
}

/* A bitonic network, which sorts each `width` entries of the tile. */
DEVICE void sort_tile(entry (&tile)[TILE], u32 width)
{
    for (u32 sorted = 1; sorted < width; sorted *= 2) {
        for (u32 distance = sorted; distance > 0; distance /= 2) {
            __syncthreads();
#pragma unroll
            for (u32 first = 0; first < TILE / 2; first += THREADS) {
                u32 pair = first + threadIdx.x, low = 2 * pair - (pair & (distance - 1));
                u32 high = low ^ (distance == sorted ? 2 * distance - 1 : distance);
                entry earlier = tile[low], later = tile[high];
                if (later.precedes(earlier)) {
                    tile[low] = later;
                    tile[high] = earlier;
                }
            }
        }
    }
    __syncthreads();
}

/* Rows are padded to whole runs, with entries that come last. Short ones share a tile. */
DEVICE void make_runs(const parameters &p)
{
    __shared__ entry tile[TILE];
    const count_t width = p.covered, padded = (p.length + width - 1) / width * width, end = p.rows * padded;
    for (count_t first = (count_t)blockIdx.x * TILE; first < end; first += (count_t)gridDim.x * TILE) {
        for (u32 i = threadIdx.x; i < TILE; i += THREADS) {
            count_t row = (first + i) / padded, place = (first + i) % padded;
            tile[i] = {~(key_bits)0, place};
            if (row < p.rows && place < p.length)
                tile[i].key =
                    ascending_key(((const key_bits *)p.x)[row * p.length + place]) ^ (key_bits)p.flip;
        }
        sort_tile(tile, width);
        for (u32 i = threadIdx.x; i < TILE; i += THREADS) {
            count_t row = (first + i) / padded, place = (first + i) % padded;
            if (row < p.rows && place < p.length)
                p.put(row, place / width, place % width, tile[i]);
        }
    }
}

/* An entry's new rank is its old one, plus the number of entries in the other run that precede it. */
DEVICE void merge_runs(const parameters &p)
{
    const i64 covered = p.covered / 2;
    const count_t pitch = min(p.count, covered);
    const count_t listed = p.length / covered * pitch + min(p.count, p.length % covered);
    for (count_t task = first_point(); task < p.rows * listed; task += point_step()) {
        const count_t row = task / listed, at = task % listed, run = at / pitch;
        const entry *entries = p.from + row * p.row_pitch, own = entries[at];
        const count_t other = min((run ^ 1) * pitch, listed);
        count_t low = other, high = min(other + pitch, listed);
        while (low < high) {
            count_t middle = low + (high - low) / 2;
            if (entries[middle].precedes(own))
                low = middle + 1;
            else
                high = middle;
        }
        p.put(row, run / 2, at % pitch + (low - other), own);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const parameters *block)
{
    const parameters p = take_arguments(block);
    if (p.from)
        merge_runs(p);
    else
        make_runs(p);
}
