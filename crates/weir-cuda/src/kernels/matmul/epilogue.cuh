// The loads and stores of a generated epilogue, which takes eight neighbours of a row at a time. Few warps
// run it, beside the tensor cores, so it spends as few instructions as it can on addresses and packing.

// The stride of the rows counts elements.
template <class T> INLINE T* element_at(u64 start, int stride, int row, int column) {
    return (T*)((u8*)(pointer<T>(start) + column) + (i64)row * (stride * (int)sizeof(T)));
}

// Asks L2 for a stretch of a row.
template <class T> INLINE void prefetch_row(const T* at, int count) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :: "l"((u64)at / 16 * 16), "r"(count * (u32)sizeof(T) / 16 * 16));
}

// Drops the first element, and adds one at the end.
template <class T> INLINE void shift_in(Pack<T, 8>& eight, u32 bits) {
    UNROLL for (int w = 0; w < eight.WORDS; ++w)
        eight.words[w] = __funnelshift_rc(eight.words[w], w + 1 < eight.WORDS ? eight.words[w + 1] : bits, 8 * sizeof(T));
}

// Unrolled, the paths for odd addresses would be predicated, and cost aligned ones their issue slots.
template <class T> INLINE Pack<T, 8> load_eight(const T* from) {
    Pack<T, 8> eight;
    if (eight.moves_whole(from, 8)) eight.load(from, 8);
    else _Pragma("unroll 1") for (int j = 0; j < 8; ++j) shift_in(eight, to_bits(from[j]));
    return eight;
}

template <class T> INLINE void store_eight(T* to, Pack<T, 8> eight) {
    if (eight.moves_whole(to, 8)) eight.store(to, 8);
    else _Pragma("unroll 1") for (int j = 0; j < 8; ++j) to[j] = eight.get(0), shift_in(eight, 0);
}

// Values that are yet to be cast to T. One instruction rounds and packs two 16-bit floats.
template <class T, class S> INLINE void store_eight(T* to, const S (&values)[8]) {
    Pack<T, 8> eight;
    if constexpr (is_half<T> && same<S, f32>) {
        UNROLL for (int w = 0; w < 4; ++w) eight.words[w] = narrow_pair<T>(values + 2 * w);
    } else {
        UNROLL for (int j = 0; j < 8; ++j) eight.set(j, cast<T>(values[j]));
    }
    store_eight(to, eight);
}
