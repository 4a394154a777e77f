// Looks through a mask before attention runs, so that its empty parts are skipped. The kernels go
// over the mask's own rows, which are `[batch, heads, queries]` with 1 where it is broadcast.

template <class M> struct MaskRows {
    Heads<M> mask;
    Span* spans;
    int keys, queries;
    i64 heads;

    INLINE MaskRows(Args& in)
        : mask(in), spans(in.address<Span>()), keys(in.next()), queries(in.next()), heads(in.next()) {}

    INLINE const M* row(i64 number) const {
        return mask.row(number / queries / heads, number / queries % heads, number % queries);
    }
};

// A block finds the span of one row.
template <class M> INLINE void find_spans(Args in) {
    const MaskRows<M> m(in);
    const Span span = span_of_mask<false>(m.row(blockIdx.x), m.mask.last_stride, m.keys);
    if (threadIdx.x == 0) m.spans[blockIdx.x] = span;
}

// The same for short rows, which would leave a block idle. A thread has one, and its warp reads them in turn.
template <class M> INLINE void find_short_spans(Args in) {
    const MaskRows<M> m(in);
    const i64 count = in.next(), number = thread_number();
    if (number - lane() >= count) return;
    const u64 own = (u64)m.row(min(number, count - 1));
    Span span;
    int seen_keys = 0;
    for (int first = 0; first < m.keys; first += WARP) {
        const int key = first + lane();
        M given[WARP];
        UNROLL for (u32 r = 0; r < WARP; ++r)
            given[r] = pointer<M>(shuffle(own, r, WARP))[min(key, m.keys - 1) * m.mask.last_stride];
        u32 seen = 0;
        UNROLL for (u32 r = 0; r < WARP; ++r) {
            const bool is_seen = key < m.keys && !hides(given[r]);
            const u32 bits = __ballot_sync(ALL_LANES, is_seen);
            seen = lane() == r ? bits : seen;
            if constexpr (!same<M, bool>)
                span.has_numbers |= __any_sync(ALL_LANES, is_seen && widen(given[r]) != 0) && lane() == r;
        }
        if (seen != 0) span.include({first + __ffs(seen) - 1, first + 32 - __clz(seen)});
        seen_keys += __popc(seen);
    }
    span.set_holes_and_origin(seen_keys);
    if (number < count) m.spans[number] = span;
}

// For the rows of each pair, marks the keys that any sees, and sets the origins.
//
// A row's origin is its first key, so that padding before it changes nothing. But only rows with one
// origin can share tiles, and in a sliding window or a scattered mask no two start alike. Such rows
// take the first key of the whole pair.
template <class M> INLINE void share_origins(Args in) {
    const MaskRows<M> m(in);
    bool* used = in.address<bool>();
    const i64 capacity = in.next();
    const int rows = in.next();
    i64 pair = blockIdx.x;
    const int number = in.coordinate(pair) * blockDim.x + threadIdx.x;
    Span* spans = m.spans + pair * rows;
    Span all;
    for (int r = threadIdx.x; r < rows; r += blockDim.x)
        all.include({spans[r].first, spans[r].end, 0, spans[r].has_holes});
    all.include_all<false>();

    if (number < rows) {
        const int first = spans[number].first, position = number % m.queries;
        const bool has_company = m.queries == 1 || position > 0 && spans[number - 1].first == first
                                 || position + 1 < m.queries && spans[number + 1].first == first;
        if (!has_company || spans[number].has_holes || first == NO_KEY)
            spans[number].origin = all.end > 0 ? all.first : 0;
    }
    if (!all.has_holes || number >= m.keys) return;
    const M* column = m.row(pair * rows) + number * m.mask.last_stride;
    bool is_seen = false;
    for (int head = 0; head < rows / m.queries; ++head) {
        // Under a causal mask, the last queries see the most.
        for (int end = m.queries; end > 0 && !is_seen; end -= 8) {
            UNROLL for (int j = 1; j <= 8; ++j)
                is_seen |= !hides(column[head * m.mask.head_stride + max(end - j, 0) * m.mask.stride]);
        }
    }
    used[pair * capacity + number] = is_seen;
}
