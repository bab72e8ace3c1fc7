/* Packs: N neighbouring elements, its lanes, which one thread loads or stores at once. */

/* The lanes stay as they lie in memory, so 16-bit ones take half the registers that their values would. */
template <class T, int N> struct pack {
    static constexpr int BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4;
    u32 words[WORDS];

    DEVICE auto operator[](int lane) const
    {
        u32 word = words[lane * sizeof(T) / 4], bits = word >> lane * sizeof(T) % 4 * 8;
        if constexpr (is_same<T, bf16>)
            return __uint_as_float(lane % 2 ? word & 0xffff0000u : word << 16);
        else if constexpr (is_same<T, f16>)
            return widen(f16{(u16)bits});
        else if constexpr (is_same<T, f32>)
            return __uint_as_float(word);
        else if constexpr (is_same<T, f64>)
            return __hiloint2double(words[2 * lane + 1], word);
        else if constexpr (sizeof(T) == 8)
            return (T)((u64)words[2 * lane + 1] << 32 | word);
        else if constexpr (is_same<T, bool>)
            return (u8)bits != 0;
        else
            return (T)bits;
    }

    /* Lanes are set in order. */
    DEVICE void set_bits(int lane, u64 bits)
    {
        int word = lane * sizeof(T) / 4, shift = lane * sizeof(T) % 4 * 8;
        words[word] = (shift ? words[word] : 0) | (u32)bits << shift;
        if constexpr (sizeof(T) == 8)
            words[word + 1] = bits >> 32;
    }

    /* Called between passes, so that each widens the lanes anew. */
    DEVICE void stay_packed()
    {
#pragma unroll
        for (int word = 0; word < WORDS; word++)
            forget_derived(words[word]);
    }
};

template <int BYTES> struct bits_of {
    typedef uint4 type;
};
template <> struct bits_of<1> {
    typedef u8 type;
};
template <> struct bits_of<2> {
    typedef u16 type;
};
template <> struct bits_of<4> {
    typedef u32 type;
};
template <> struct bits_of<8> {
    typedef u64 type;
};

/* How a pack is moved: whole, from an address that is a multiple of its size; the same, telling the caches
 * that it is not wanted again; or lane by lane, from any address. */
enum pack_move { WHOLE, WHOLE_LAST, BY_LANE };

template <int N, pack_move MOVE, class T> DEVICE pack<T, N> load_pack(const T *address)
{
    pack<T, N> loaded;
    if constexpr (MOVE == BY_LANE) {
#pragma unroll
        for (int lane = 0; lane < N; lane++)
            loaded.set_bits(lane, read_only((const typename bits_of<sizeof(T)>::type *)address + lane));
    } else {
        typedef typename bits_of<loaded.BYTES>::type piece;
#pragma unroll
        for (int word = 0; word < loaded.WORDS; word += 4) {
            const piece *from = (const piece *)address + word / 4;
            piece bits = MOVE == WHOLE_LAST ? read_last(from) : read_only(from);
            u32 *to = loaded.words + word;
            if constexpr (sizeof bits == 16)
                to[0] = bits.x, to[1] = bits.y, to[2] = bits.z, to[3] = bits.w;
            else if constexpr (sizeof bits == 8)
                to[0] = bits, to[1] = bits >> 32;
            else
                to[0] = bits;
        }
    }
    return loaded;
}

template <class T, int N, class Value> DEVICE pack<T, N> pack_values(const Value (&values)[N])
{
    pack<T, N> packed;
#pragma unroll
    for (int lane = 0; lane < N; lane += is_half<T> ? 2 : 1) {
        if constexpr (is_half<T>)
            packed.words[lane / 2] = narrow_pair<T>(values[lane], values[lane + 1]);
        else if constexpr (is_same<T, f32>)
            packed.set_bits(lane, __float_as_uint(values[lane]));
        else if constexpr (is_same<T, f64>)
            packed.set_bits(lane, __double_as_longlong(values[lane]));
        else
            packed.set_bits(lane, (typename bits_of<sizeof(T)>::type)values[lane]);
    }
    return packed;
}

/* The pack has at least 2 lanes and at most 16 bytes. */
template <pack_move MOVE, class T, int N, class Value>
DEVICE void store_pack(T *address, const Value (&values)[N])
{
    if constexpr (MOVE == BY_LANE) {
#pragma unroll
        for (int lane = 0; lane < N; lane++)
            store(address + lane, values[lane]);
    } else {
        pack<T, N> packed = pack_values<T>(values);
        typedef typename bits_of<packed.BYTES>::type piece;
        piece bits, *to = (piece *)address;
        if constexpr (sizeof bits == 16)
            bits = {packed.words[0], packed.words[1], packed.words[2], packed.words[3]};
        else if constexpr (sizeof bits == 8)
            bits = (u64)packed.words[1] << 32 | packed.words[0];
        else
            bits = packed.words[0];
        if constexpr (MOVE == WHOLE_LAST)
            write_last(to, bits);
        else
            write_global(to, bits);
    }
}

/* How many elements an address lies past the start of a pack. */
template <int N, class T> DEVICE u32 lane_at(const T *address)
{
    return (u32)((u64)address / sizeof(T)) % N;
}

/* A row as whole packs, and the few elements at its two edges. */
template <int N> struct peeled_row {
    count_t head, packs, edges;

    template <class T> DEVICE peeled_row(const T *start, count_t length)
    {
        head = min(length, (count_t)((N - lane_at<N>(start)) % N));
        packs = (length - head) / N;
        edges = length - packs * N;
    }

    DEVICE count_t edge_element(count_t edge) const
    {
        return edge < head ? edge : edge + packs * N;
    }
};
