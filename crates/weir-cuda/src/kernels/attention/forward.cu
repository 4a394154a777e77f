// FlashAttention (Dao, "FlashAttention-2", arXiv:2307.08691), and for decoding its split-KV form,
// also called flash-decoding. The two give the same bits, since they sum in one order:
//
// - From a row's origin, the keys are cut into *segments* of SEGMENT keys, and those into tiles of N.
// - Each segment has an online softmax of its own, over its tiles in order.
// - The segments are merged in order, starting from the sink.
//
// FlashAttention's block goes through all the segments of its rows. In split-KV a block takes one.
// `pipelined.cu` has FlashAttention's form for Hopper.
//
// A row's *origin* is the key that its tiles are counted from; see `masks.cu`. A *sink* is an optional
// logit that joins the softmax's denominator and has no value. D and E are the padded head_dim and
// value_dim.

// The softmax of the segments of one row that are merged so far.
template <Mask MASK> struct Merge {
    f32 largest, total, rescale, share;

    INLINE Merge(f32 sink) : largest(fmaxf(sink, FLOOR)), total(weight<MASK>(sink, largest)) {}

    INLINE void take(f32 next_largest, f32 next_total) {
        const f32 top = fmaxf(largest, next_largest);
        rescale = weight<MASK>(largest, top), share = weight<MASK>(next_largest, top);
        largest = top, total = fmaf(total, rescale, next_total * share);
    }

    // Adds a sum of the segment that was taken last.
    INLINE f32 add(f32 merged, f32 next) const { return fmaf(merged, rescale, next * share); }
    // Adding 0 turns -0 into 0, so a zero's sign does not depend on how many empty segments were merged.
    static INLINE f32 result(f32 merged, f32 normalizer) { return fmaf(merged, normalizer, 0); }
};

// The merged segments of a thread's rows. Their sums wait in a *stash*, since registers hold those of the
// current segment. Its first SHARED columns are in shared memory, among those of BLOCK threads, and the
// rest in local memory.
template <Mask MASK, int E, int SHARED = 0, int BLOCK = 0> struct Segments {
    typedef float4 Local[SHARED == E ? 1 : (E - SHARED) / 8];
    Merge<MASK> merges[2];
    float4 *local, *shared;
    bool has_stash = false;

    // The compiler cannot tell that `keys < 0` is always 0, and so keeps `local` out of registers.
    template <class Rows> INLINE Segments(const Rows& rows, Local& local, void* shared = nullptr)
        : merges{rows.a.sink(rows.query(0)), rows.a.sink(rows.query(1))}, local(local + (rows.a.keys < 0)),
          shared((float4*)shared + threadIdx.x) {}

    INLINE float4& stash(int n) const { return n < SHARED / 8 ? shared[n * BLOCK] : local[n - SHARED / 8]; }

    // Takes a segment's softmax, and starts the next one's. `put_away` must follow.
    INLINE void end(Softmax<MASK>& softmax) {
        UNROLL for (int i = 0; i < 2; ++i) merges[i].take(softmax.largest[i], quad_sum(softmax.total[i]));
        softmax = {};
    }

    INLINE void add_stash(Fragment<E>& sums) const {
        if (!has_stash) return sums.each([&](f32& sum, int i, int) { sum *= merges[i].share; });
        UNROLL for (int n = 0; n < E / 8; ++n) {
            const float4 four = stash(n);
            const f32 merged[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (int j = 0; j < 4; ++j)
                sums.parts[n][j] = merges[j / 2].add(merged[j], sums.parts[n][j]);
        }
    }

    // The next segment's sums must then start from zero.
    INLINE void put_away(Fragment<E>& sums) {
        add_stash(sums);
        UNROLL for (int n = 0; n < E / 8; ++n) {
            const f32* part = sums.parts[n];
            stash(n) = {part[0], part[1], part[2], part[3]};
        }
        has_stash = true;
    }

    // Merges the last segment, and turns its sums into the results.
    INLINE void finish(Softmax<MASK>& softmax, Fragment<E>& sums) {
        end(softmax), add_stash(sums);
        const f32 factors[2] = {normalizer(merges[0].total), normalizer(merges[1].total)};
        sums.each([&](f32& sum, int i, int) { sum = Merge<MASK>::result(sum, factors[i]); });
    }
};

template <class Rows, int E> INLINE void store_results(const Rows& rows, Span pass, Fragment<E>& results) {
    const auto& a = rows.a;
    UNROLL for (int i = 0; i < 2; ++i)
        store_row(results, i, rows.is_in(pass, i), a.row_of(a.out, rows.query(i)), a.value_dim, 1);
}

// FlashAttention keeps a block of queries in shared memory, and streams tiles of keys and values past
// them. A step multiplies the queries by one tile's keys, and the last tile's weights by its values.
// One barrier starts each step, and the next step's tiles load during it.
template <class T, Mask MASK, int D, int E, int N, int SEGMENT, int WARPS>
INLINE void flash_attention(Args in) {
    typedef Tiling<T, D, E, WARPS> Tiles;
    constexpr int BLOCK = Tiles::BLOCK;
    Attention<T, MASK> a(in);
    a.find_common_span();

    const QueryRows<T, MASK, Tiles::ROWS> rows(a, a.block, 16 * warp());
    const typename Tiles::Keys k_tiles{(T*)dynamic_shared}, q_tile = k_tiles.from_row(2 * N);
    const typename Tiles::Values v_tiles{q_tile.from_row(Tiles::ROWS).start};
    rows.template load<BLOCK>(q_tile, a.q, a.head_dim);

    rows.each_pass([&](Span pass) {
        // Starts to load the values of the tile at `key`, and the keys of the next. Both are
        // double-buffered, and `stage` is the row, 0 or N, at which this tile's buffers start.
        const auto fetch = [&](int key, int stage) {
            a.template load<N, BLOCK>(k_tiles.from_row(N - stage), a.k, a.head_dim, pass, key + N);
            a.template load<N, BLOCK>(v_tiles.from_row(stage), a.v, a.value_dim, pass, key);
        };
        const int start = first_tile<N>(pass);
        typename Segments<MASK, E>::Local stash;
        Segments<MASK, E> segments(rows, stash);
        Softmax<MASK> softmax;
        Fragment<E> sums;
        a.template load<N, BLOCK>(k_tiles, a.k, a.head_dim, pass, start);
        const HiddenValues<T, MASK, Tiles::ROWS> hidden_values{rows, pass};
        bool has_cleared = false;
        cp_async_wait();
        if (pass.end > 0) {
            Fragment<N> scores;
            fetch(start, 0);
            gemm_nt(scores, q_tile, rows.warp_row, k_tiles);
            for (int key = start, stage = 0;; key += N, stage = N - stage) {
                if ((u32)(key - pass.origin) % SEGMENT == 0 && key != start)
                    segments.end(softmax), segments.put_away(sums), sums = {};
                rows.score(scores, pass, key);
                softmax.take(scores, {a.scale, pass}, sums);
                const Weights<T, N> weights(scores);
                cp_async_wait();
                has_cleared |= hidden_values.template clear<N, E, BLOCK>(v_tiles.from_row(stage), key);
                if (key + N >= pass.end) {
                    gemm_nn_accumulate(sums, weights, v_tiles.from_row(stage));
                    break;
                }
                fetch(key + N, N - stage);
                gemm_nt(scores, q_tile, rows.warp_row, k_tiles.from_row(N - stage));
                gemm_nn_accumulate(sums, weights, v_tiles.from_row(stage));
            }
        }
        segments.finish(softmax, sums);
        if (has_cleared) hidden_values.restore(sums, start, 0);
        store_results(rows, pass, sums);
    });
}

// What split-KV leaves of each segment of each row: E sums, the largest score, and the total.
template <int E> struct Partials {
    static constexpr int SIZE = E + 4;
    f32* start;
    int segments;

    INLINE Partials(Args& in) : start(in.address<f32>()), segments(in.next()) {}
    INLINE f32* of(i64 row, int segment) const { return start + (row * segments + segment) * SIZE; }
};

// A warp merges the segments of one row.
template <int SEGMENT, int WARPS, int E, class T, Mask MASK>
INLINE void merge_segments(const Attention<T, MASK>& a, Partials<E> partials) {
    constexpr int AT_ONCE = 16;
    const int row = a.block * WARPS + warp(), count = (a.keys - 1) / SEGMENT + 1;
    if (row >= a.rows()) return;
    for (int column = 4 * lane(); column < a.value_dim; column += 4 * WARP) {
        Merge<MASK> merge(a.sink(a.query(row)));
        f32 sums[4] = {};
        for (int first = 0; first < count; first += AT_ONCE) {
            Vector<f32, 4> parts[AT_ONCE];
            Vector<f32, 2> softmaxes[AT_ONCE];
            UNROLL for (int n = 0; n < AT_ONCE; ++n) {
                const f32* partial = partials.of(a.pair * a.rows() + row, min(first + n, count - 1));
                parts[n] = *(Vector<f32, 4>*)(partial + column);
                softmaxes[n] = *(Vector<f32, 2>*)(partial + E);
            }
            UNROLL for (int n = 0; n < AT_ONCE; ++n) {
                const bool exists = first + n < count;
                merge.take(softmaxes[n].items[0], exists ? softmaxes[n].items[1] : 0);
                UNROLL for (int j = 0; j < 4; ++j)
                    sums[j] = merge.add(sums[j], exists ? parts[n].items[j] : 0);
            }
        }
        Pack<T, 4> results;
        const f32 factor = normalizer(merge.total);
        UNROLL for (int j = 0; j < 4; ++j) results.set(j, narrow<T>(merge.result(sums[j], factor)));
        results.store(a.row_of(a.out, a.query(row)) + column, a.value_dim - column);
    }
}

// Split-KV: a block takes one segment for 8 * LIVE rows. Its warps share out a tile's keys to find the
// scores, and then the values' columns. Each of them works out the same softmax.
//
// With more than one segment, a second launch merges them. That is this kernel too, so that a KV
// cache that grows needs no new code.
template <class T, Mask MASK, int D, int E, int N, int SEGMENT, int WARPS, int STAGES, int LIVE>
INLINE void split_kv_attention(Args in, u64 launch_flags) {
    typedef Tiling<T, D, E, WARPS> Tiles;
    constexpr int BLOCK = Tiles::BLOCK, UNIT = on_tensor_cores<T> ? 16 : 8;
    constexpr int KEYS = (N / UNIT + WARPS - 1) / WARPS * UNIT;
    constexpr int COLUMNS = (E / UNIT + WARPS - 1) / WARPS * UNIT;
    Attention<T, MASK> a(in);
    const Partials<E> partials(in);
    const int ahead = in.next(), segment = a.block % partials.segments;
    const bool merges_segments = in.next(), is_all_seen = MASK == Mask::None && a.window_left >= a.keys;
    // A block alone has too few loads in flight to hide memory's latency, so its first `ahead` keys
    // are prefetched to L2. Where no key is masked, that need not wait for the previous kernel.
    if (is_all_seen && !merges_segments)
        a.template prefetch<N>(segment * SEGMENT, min(segment * SEGMENT + ahead, a.keys));
    const DependentLaunch launch(launch_flags);
    if (merges_segments) return merge_segments<SEGMENT, WARPS>(a, partials);
    if (segment * SEGMENT >= a.keys) return;
    a.find_common_span();

    const QueryRows<T, MASK, 8 * LIVE, LIVE> rows(a, a.block / partials.segments, 0);
    const typename Tiles::Keys k_tiles{(T*)dynamic_shared};
    const typename Tiles::Values v_tiles{k_tiles.from_row(STAGES * N).start};
    const typename Tiles::Keys q_tile{v_tiles.from_row(STAGES * N).start};
    // Pairs of scores, by a thread's row, their columns, and the lane.
    const auto exchange = (float2(*)[N / 8][WARP])q_tile.from_row(16).start;
    const int own_key = warp() * KEYS, own_column = warp() * COLUMNS;
    rows.template load<BLOCK>(q_tile, a.q, a.head_dim);

    rows.each_pass([&](Span pass) {
        const int start = max(first_tile<N>(pass), pass.origin + segment * SEGMENT);
        pass.end = min(pass.end, pass.origin + (segment + 1) * SEGMENT);
        const auto fetch = [&](auto tiles, const Heads<T>& array, int width, int key, int stage) {
            a.template load<N, BLOCK>(tiles.from_row(stage * N), array, width, pass, key);
            commit_copies();
        };
        _Pragma("unroll 1") for (int stage = 0; stage < STAGES; ++stage) {
            fetch(k_tiles, a.k, a.head_dim, start + stage * N, stage);
            fetch(v_tiles, a.v, a.value_dim, start + stage * N, stage);
        }
        if (!is_all_seen) a.template prefetch<N>(start + STAGES * N, min(start + ahead, pass.end));
        Merge<MASK> merges[2] = {a.sink(rows.query(0)), a.sink(rows.query(LIVE - 1))};
        Softmax<MASK, LIVE> softmax;
        Fragment<COLUMNS> sums;
        const HiddenValues<T, MASK, 8 * LIVE, LIVE> hidden_values{rows, pass};
        bool has_cleared = false;
        for (int key = start, stage = 0; key < pass.end; key += N, stage = (stage + 1) % STAGES) {
            wait_for_copies<2 * STAGES - 1>();
            if (own_key < N) {
                Fragment<KEYS> own;
                gemm_nt(own, q_tile, 0, k_tiles.from_row(stage * N + own_key));
                rows.score(own, pass, key + own_key);
                UNROLL for (int i = 0; i < LIVE; ++i) UNROLL for (int j = 0; j < own.COLUMNS; j += 2)
                    exchange[i][own_key / 8 + j / 2][lane()] = {own.at(i, j), own.at(i, j + 1)};
            }
            __syncthreads();
            fetch(k_tiles, a.k, a.head_dim, key + STAGES * N, stage);
            Fragment<N> scores;
            UNROLL for (int i = 0; i < LIVE; ++i) UNROLL for (int j = 0; j < scores.COLUMNS; j += 2) {
                const float2 two = exchange[i][j / 2][lane()];
                scores.at(i, j) = two.x, scores.at(i, j + 1) = two.y;
            }
            softmax.take(scores, {a.scale, pass}, sums);
            const Weights<T, N> weights(scores);
            wait_for_copies<2 * STAGES - 1>();
            has_cleared |= hidden_values.template clear<N, E, BLOCK>(v_tiles.from_row(stage * N), key);
            const typename Tiles::Values columns{v_tiles.at(stage * N, own_column)};
            if (own_column < E) gemm_nn_accumulate(sums, weights, columns);
            __syncthreads();
            fetch(v_tiles, a.v, a.value_dim, key + STAGES * N, stage);
        }
        if (has_cleared) hidden_values.restore(sums, start, own_column);
        UNROLL for (int i = 0; i < LIVE; ++i) {
            const f32 largest = softmax.largest[i], total = quad_sum(softmax.total[i]);
            if (!rows.is_in(pass, i)) continue;
            if (partials.segments > 1) {
                f32* partial = partials.of(a.pair * a.rows() + rows.row(i), segment);
                sums.store(i, partial + own_column, E - own_column, 1);
                if (own_column == 0 && lane() % 4 == 0) partial[E] = largest, partial[E + 1] = total;
                continue;
            }
            merges[i].take(largest, total);
            const f32 factor = normalizer(merges[i].total);
            UNROLL for (int j = 0; j < sums.COLUMNS; ++j)
                sums.at(i, j) = merges[i].result(merges[i].add(0, sums.at(i, j)), factor);
            sums.store(i, a.row_of(a.out, rows.query(i)) + own_column, a.value_dim - own_column, 1);
        }
    });
    // A block that saw no key must not end while its queries are on their way.
    wait_for_copies<0>();
}
