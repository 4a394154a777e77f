// The loads and stores of a generated epilogue, which takes N neighbours of a row at a time. Few warps
// run it, so it spends as few instructions as it can on addresses and packing.

// The stride of the rows counts elements.
template <class T> INLINE T* element_at(u64 start, int stride, int row, int column) {
    return (T*)((u8*)(pointer<T>(start) + column) + (i64)row * (stride * (int)sizeof(T)));
}

// Asks L2 for a stretch of a row. It needs Hopper.
template <class T> INLINE void prefetch_row(const T* at, int count) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :: "l"((u64)at / 16 * 16), "r"(count * (u32)sizeof(T) / 16 * 16));
}

template <int N, class T> INLINE Pack<T, N> load_lanes(const T* from) {
    Pack<T, N> lanes;
    lanes.load_whole(from, lanes.is_aligned((u64)from));
    return lanes;
}

template <class T, int N> INLINE void store_lanes(T* to, Pack<T, N> lanes) {
    lanes.store_whole(to, lanes.is_aligned((u64)to));
}

// Values that are yet to be cast to T. One instruction rounds and packs two 16-bit floats.
template <class T, class S, int N> INLINE void store_lanes(T* to, const S (&values)[N]) {
    Pack<T, N> lanes;
    if constexpr (is_half<T> && same<S, f32>) {
        UNROLL for (int w = 0; w < N / 2; ++w) lanes.words[w] = narrow_pair<T>(values + 2 * w);
    } else {
        UNROLL for (int j = 0; j < N; ++j) lanes.set(j, cast<T>(values[j]));
    }
    store_lanes(to, lanes);
}

// Runs an epilogue on `product(i)`, for ROWS rows that are STEP apart and before `end`. All the loads
// come first, since the compiler cannot move one past a store.
template <int ROWS, int STEP, class E, class Results>
INLINE void finish_rows(const E& epilogue, Results product, int first, int end, int column) {
    typename E::Loaded loaded[ROWS];
    UNROLL for (int i = 0; i < ROWS; ++i)
        if (first + i * STEP < end) loaded[i] = epilogue.load(first + i * STEP, column);
    UNROLL for (int i = 0; i < ROWS; ++i)
        if (first + i * STEP < end) epilogue.apply(product(i), loaded[i], first + i * STEP, column);
}
