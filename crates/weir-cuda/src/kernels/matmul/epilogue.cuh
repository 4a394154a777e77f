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

template <class T> INLINE Pack<T, 8> load_eight(const T* from) {
    Pack<T, 8> eight;
    eight.load_whole(from, eight.is_aligned((u64)from));
    return eight;
}

template <class T> INLINE void store_eight(T* to, Pack<T, 8> eight) { eight.store_whole(to, eight.is_aligned((u64)to)); }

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
