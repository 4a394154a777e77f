// FlashAttention's backward pass (Dao, "FlashAttention-2", arXiv:2307.08691), as two kernels: one keeps
// queries in shared memory, for dq, and one keeps keys, for dk and dv. So each result has one writer
// and one order, and there are no atomics. `pipelined.cu` has their form for Hopper.

// The tiles of each streamed array in shared memory. Without `cp.async`, a second would hide nothing.
constexpr int BUFFERS = __CUDA_ARCH__ >= 800 ? 2 : 1;

// Waits for the tiles at row `stage` of their buffers, and runs `use`. Meanwhile, or afterwards if
// there is one buffer, `fetch(stage)` gets the next.
template <int N, class Fetch, class Use> INLINE void stream_tile(int& stage, Fetch fetch, Use use) {
    cp_async_wait();
    if constexpr (BUFFERS == 2) fetch(N - stage), use(), stage = N - stage;
    else use(), __syncthreads(), fetch(0);
}

// What the kernel for dq leaves, of each query's softmax, to the one for dk and dv.
struct alignas(16) RowStatistics {
    // The paper's L, in base 2, and its D: out . cotangent. A score's gradient is its weight times
    // `cotangent . value - delta`.
    f32 log_sum_exp, delta;
    // The first in two parts, for where it is too large to be precise.
    f32 largest, inverse_total;
};

template <class T> struct Gradients {
    Heads<T> cotangent, q, k, v, sinks;
    Heads<RowStatistics> statistics;
    // See `mend.cu`. Nobody clears it, since a false alarm changes no result.
    u32* alarm;
    static constexpr u32 RAISED = 0x6d656e64;

    INLINE Gradients(Args& in)
        : cotangent(in), q(in), k(in), v(in), sinks(in), statistics(in), alarm(in.address<u32>()) {}

    template <int N> INLINE void check_finite(Fragment<N>& sums) const {
        f32 zeros[2] = {};
        sums.each([&](f32& sum, int i, int) { zeros[i] = fmaf(sum, 0, zeros[i]); });
        if (zeros[0] + zeros[1] != 0) *alarm = RAISED;
    }
};

// A thread's share of the dot product of two rows of E. Four lanes take 16 bytes each in turn, and
// `load(column, left, right)` gets them.
template <class T, int E, class Load> INLINE f32 share_of_dot(Load load) {
    constexpr int V = 16 / sizeof(T);
    f32 dot = 0;
    UNROLL for (int first = 0; first < E; first += 4 * V) {
        Pack<T, V> left, right;
        load(first + lane() % 4 * V, left, right);
        UNROLL for (int j = 0; j < V; ++j) dot = fmaf(widen(left.get(j)), widen(right.get(j)), dot);
    }
    return dot;
}

// The gradients of a thread's queries. Each is a weighted sum like the result, so the same online
// softmax serves, and the forward pass need not save its log-sum-exp.
template <class T, Mask MASK, int D, int ROWS> struct QueryGradient {
    const QueryRows<T, MASK, ROWS>& rows;
    const Gradients<T>& g;
    const Attention<T, MASK>& a = rows.a;
    f32 delta[2];
    Softmax<MASK> softmax;
    Fragment<D> sums;

    // `share(i)` is the thread's share of a row's `delta`.
    template <class Share>
    INLINE QueryGradient(const QueryRows<T, MASK, ROWS>& rows, const Gradients<T>& g, Share share)
        : rows(rows), g(g) {
        UNROLL for (int i = 0; i < 2; ++i) {
            const Merge<MASK> sink(a.sink(rows.query(i)));
            softmax.largest[i] = sink.largest, softmax.total[i] = lane() % 4 == 0 ? sink.total : 0;
            delta[i] = quad_sum(share(i));
        }
    }

    // Takes `delta` from each `cotangent . value`.
    template <int N> INLINE void center(Fragment<N>& products) const {
        products.each([&](f32& product, int i, int) { product -= delta[i]; });
    }

    // The scores' gradients, from `q . k` and the centered products. It also rescales the sums.
    template <int N>
    INLINE Weights<T, N> take(Fragment<N>& scores, Fragment<N>& centered, Span pass, int key) {
        // A weight of 0 would not cancel a hidden value's NaN.
        rows.score(scores, pass, key, [&] {
            centered.each([&](f32& each, int i, int j) { each = scores.at(i, j) == hidden() ? 0 : each; });
        });
        softmax.survey(scores, {a.scale, pass}), softmax.weigh(scores);
        centered.each([&](f32& each, int i, int j) { each *= scores.at(i, j); });
        const Weights<T, N> result(centered);
        if (__any_sync(ALL_LANES, softmax.decays[0] != 1 || softmax.decays[1] != 1)) softmax.rescale(sums);
        return result;
    }

    INLINE void store(Span pass) {
        g.check_finite(sums);
        UNROLL for (int i = 0; i < 2; ++i) {
            const f32 largest = softmax.largest[i], total = quad_sum(softmax.total[i]);
            const f32 inverse = normalizer(total);
            const Query query = rows.query(i);
            store_row(sums, i, rows.is_in(pass, i), a.row_of(g.q, query), a.head_dim, a.scale * inverse);
            if (!rows.is_in(pass, i) || lane() % 4 != 0) continue;
            const f32 log_sum_exp = largest * (LOG2_E / SCORE_UNIT<MASK>) + __log2f(total);
            *a.row_of(g.statistics, query) = {log_sum_exp, delta[i], largest, inverse};
            const f32 sink_weight = weight<MASK>(a.sink(query), largest) * inverse;
            *a.row_of(g.sinks, query) = narrow<T>(-sink_weight * delta[i]);
        }
    }
};

template <class T, Mask MASK, int D, int E, int N, int WARPS> INLINE void flash_attention_dq(Args in) {
    typedef Tiling<T, D, E, WARPS> Tiles;
    constexpr int BLOCK = Tiles::BLOCK, ROWS = Tiles::ROWS;
    Attention<T, MASK> a(in);
    const Gradients<T> g(in);
    a.find_common_span();

    const QueryRows<T, MASK, ROWS> rows(a, a.block, 16 * warp());
    const typename Tiles::Keys k_tiles{(T*)dynamic_shared}, q_tile = k_tiles.from_row(BUFFERS * N);
    const typename Tiles::Values v_tiles{q_tile.from_row(ROWS).start};
    const auto cotangents = v_tiles.from_row(BUFFERS * N);
    rows.template load<BLOCK>(q_tile, a.q, a.head_dim);
    rows.template load<BLOCK>(cotangents, g.cotangent, a.value_dim);

    rows.each_pass([&](Span pass) {
        const auto fetch = [&](int key, int stage) {
            a.template load<N, BLOCK>(k_tiles.from_row(stage), a.k, a.head_dim, pass, key);
            a.template load<N, BLOCK>(v_tiles.from_row(stage), a.v, a.value_dim, pass, key);
        };
        fetch(first_tile<N>(pass), 0);
        QueryGradient<T, MASK, D, ROWS> dq(rows, g, [&](int i) {
            return share_of_dot<T, E>([&](int column, auto& out, auto& cotangent) {
                out.load(a.row_of(a.out, rows.query(i)) + column, a.value_dim - column);
                cotangent.load(a.row_of(g.cotangent, rows.query(i)) + column, a.value_dim - column);
            });
        });
        for (int key = first_tile<N>(pass), stage = 0; key < pass.end; key += N) {
            stream_tile<N>(stage, [&](int next) { fetch(key + N, next); }, [&] {
                Fragment<N> scores, products;
                gemm_nt(scores, q_tile, rows.warp_row, k_tiles.from_row(stage));
                gemm_nt(products, cotangents, rows.warp_row, v_tiles.from_row(stage));
                dq.center(products);
                gemm_nn_accumulate(dq.sums, dq.take(scores, products, pass, key), k_tiles.from_row(stage));
            });
        }
        dq.store(pass);
        // The next pass takes the buffers, and a pass with no keys has not waited for its queries.
        cp_async_wait();
    });
}

// The positions of the queries that may see any of the keys `first..end`, as a span. Some threads
// share the search, and `combine` includes in a span those of all of them.
template <class T, Mask MASK, class Combine>
INLINE Span queries_of(const Attention<T, MASK>& a, int first, int end, int thread, int threads,
                       Combine combine) {
    Span all;
    if constexpr (MASK != Mask::None) {
        const int heads = a.spans.head_stride == 0 ? 1 : (int)a.gqa_ratio;
        const int queries = a.spans.stride == 0 ? 1 : a.queries;
        for (int head = 0; head < heads; ++head) {
            for (int position = thread; position < queries; position += threads) {
                const Span span = a.mask_span({a.kv_head * a.gqa_ratio + head, position});
                const int last = queries == 1 ? a.queries : position + 1;
                if (span.first < end && span.end > first)
                    all.include({position, last, 0, span.has_holes, span.has_numbers});
            }
        }
        combine(all);
    } else {
        all = {0, a.queries};
    }
    all.first = max(all.first, first - a.own_key(0) - a.window_right);
    all.end = min(all.end, end - 1 - a.own_key(0) + a.window_left);
    return all;
}

// The gradients of a warp's 16 keys from `key` on, and of their values.
template <class T, Mask MASK, int D, int E, bool DK, bool DV> struct KeyGradients {
    const Attention<T, MASK>& a;
    const int key;
    Fragment<D> k_sums;
    Fragment<E> v_sums;

    // A bit for each key that is in a query's span. Of N queries, lane `n` has `2 * n` and the next.
    template <int N> INLINE u32 seen_by(Query first) const {
        u32 bits = 0;
        UNROLL for (int n = 0; n < 2; ++n) {
            const int position = first.position + 2 * lane() % N + n;
            const Span span = a.span({first.head, min(position, a.queries - 1)});
            const auto before = [&](int end) { return (1u << min(max(end - key, 0), 16)) - 1; };
            if (position < a.queries) bits |= (before(span.end) & ~before(span.first)) << 16 * n;
        }
        return bits;
    }

    // Whether the spans of N queries hold all the keys.
    template <int N> INLINE bool is_seen_by_all(Query first) const {
        if (a.has_spans()) return __all_sync(ALL_LANES, seen_by<N>(first) == ~0u);
        const int last = first.position + N - 1;
        return last < a.queries && a.in_window(a.common_span, last, first.position).holds(key, 16);
    }

    // Whether the log-sum-exps of N queries are so small that their rounding is lost in the weights' own.
    template <int N> static INLINE bool are_precise(const RowStatistics* statistics) {
        const auto is_precise = [&](u32 n) { return fabsf(statistics[n % N].log_sum_exp) < 256; };
        return is_half<T> && __all_sync(ALL_LANES, is_precise(lane()) & is_precise(lane() + WARP));
    }

    // Turns `k . q` into weights, and `value . cotangent` into the scores' gradients, where no key is
    // masked and the statistics `are_precise`.
    template <int N>
    INLINE void take_plain(Fragment<N>& weights, Fragment<N>& d_scores,
                           const RowStatistics* statistics) const {
        UNROLL for (int j = 0; j < weights.COLUMNS; ++j) {
            const float2 s = *(const float2*)&statistics[weights.column(j)].log_sum_exp;
            UNROLL for (int i = 0; i < 2; ++i) {
                weights.at(i, j) = ex2(fmaf(weights.at(i, j), a.scale * LOG2_E, -s.x));
                if (DK) d_scores.at(i, j) = weights.at(i, j) * (d_scores.at(i, j) - s.y);
            }
        }
    }

    // The same for any tile.
    template <int N>
    INLINE void take(Fragment<N>& weights, Fragment<N>& d_scores, const RowStatistics* statistics,
                     Query first, Span seers) const {
        const u32 seen = seen_by<N>(first);
        const Scaling<MASK> scaling(a.scale, seers);
        scaling.prepare(weights);
        // A bit for each of the thread's own scores.
        u32 masked = 0;
        if (MASK != Mask::None && !seers.is_plain()) {
            weights.each([&](f32& score, int i, int j) {
                const Query query{first.head, min(first.position + weights.column(j), a.queries - 1)};
                score = scaling.masked(score, a.mask_at(query, key + weights.row(i)));
                masked |= (u32)(score == hidden()) << 2 * j + i;
            });
        }
        UNROLL for (int j = 0; j < weights.COLUMNS; ++j) {
            const RowStatistics s = statistics[weights.column(j)];
            const bool rounds = needs_rounded_scores<MASK>(s.largest);
            const f32 before = rounds ? scaling.factor : 1, factor = rounds ? 1 : scaling.factor;
            UNROLL for (int i = 0; i < 2; ++i) {
                weights.at(i, j) = weight<MASK>(weights.at(i, j) * before, factor, s.largest) * s.inverse_total;
                if (DK) d_scores.at(i, j) = weights.at(i, j) * (d_scores.at(i, j) - s.delta);
            }
        }
        // What is hidden may be a NaN by now.
        UNROLL for (int j = 0; j < weights.COLUMNS; ++j) {
            const u32 bits = __shfl_sync(ALL_LANES, seen, j / 2 * 4 + lane() % 4) >> lane() / 4;
            UNROLL for (int i = 0; i < 2; ++i) {
                const bool sees = bits & 1 << j % 2 * 16 + 8 * i && !(masked & 1u << 2 * j + i);
                if (!sees) weights.at(i, j) = d_scores.at(i, j) = 0;
            }
        }
    }

    // Into a contiguous [batch, heads, queries, keys].
    template <int N> INLINE void store_scores(T* to, Fragment<N>& d_scores, Query first) const {
        to += ((a.batch * a.kv_heads * a.gqa_ratio + first.head) * a.queries + first.position) * a.keys + key;
        d_scores.each([&](f32& each, int i, int j) {
            const int query = d_scores.column(j), own = d_scores.row(i);
            if (first.position + query < a.queries && key + own < a.keys) to[(i64)query * a.keys + own] = narrow<T>(each);
        });
    }

    INLINE void store(const Gradients<T>& g) {
        if (DK) g.check_finite(k_sums);
        if (DV) g.check_finite(v_sums);
        UNROLL for (int i = 0; i < 2; ++i) {
            const int position = key + k_sums.row(i);
            const bool exists = position < a.keys;
            const Query place{a.kv_head, position};
            if (DK) store_row(k_sums, i, exists, a.row_of(g.k, place), a.head_dim, a.scale);
            if (DV) store_row(v_sums, i, exists, a.row_of(g.v, place), a.value_dim, 1);
        }
    }
};

// A block keeps keys and values, and streams the queries of each head that shares them. So the
// heads of a GQA group are summed in float32, and rounded once. Where registers do not hold the sums
// of both dk and dv, each has a launch of its own. With D_MASK it also stores the scores' gradients.
template <class T, Mask MASK, int D, int E, int N, int WARPS, bool DK, bool DV, bool D_MASK>
INLINE void flash_attention_dkv(Args in) {
    typedef Tiling<T, D, E, WARPS> Tiles;
    constexpr int BLOCK = Tiles::BLOCK, ROWS = Tiles::ROWS;
    Attention<T, MASK> a(in);
    const Gradients<T> g(in);
    a.find_common_span();

    T* const mask_gradient = D_MASK ? in.address<T>() : nullptr;
    const int first_key = a.block * ROWS, warp_row = 16 * warp();
    const typename Tiles::Keys q_tiles{(T*)dynamic_shared}, k_tile = q_tiles.from_row(BUFFERS * N);
    const typename Tiles::Values cotangents{k_tile.from_row(ROWS).start};
    const auto v_tile = cotangents.from_row(BUFFERS * N);
    RowStatistics* statistics = (RowStatistics*)v_tile.from_row(ROWS).start;
    const Span seers = queries_of(a, first_key, first_key + ROWS, threadIdx.x, BLOCK,
                                  [](Span& span) { span.include_all<false>(); });
    const i64 last_head = (a.kv_head + 1) * a.gqa_ratio - 1;
    const auto fetch = [&](Query from, int stage) {
        if (from.head > last_head) return;
        const int first = from.position;
        a.q.template load<N, BLOCK>(q_tiles.from_row(stage), a.batch, from.head, first,
                                   a.queries, a.head_dim);
        g.cotangent.template load<N, BLOCK>(cotangents.from_row(stage), a.batch, from.head, first,
                                           a.queries, a.value_dim);
        UNROLL for (int pass = 0; pass < N; pass += BLOCK) {
            const int n = pass + threadIdx.x;
            const RowStatistics* source = g.statistics.row(a.batch, from.head, 0) + first + n;
            if (n < N) cp_async(statistics + stage + n, source, first + n < a.queries);
        }
    };

    const bool is_seen = seers.first < seers.end;
    Query next{is_seen ? a.kv_head * a.gqa_ratio : last_head + 1, seers.first};
    if (is_seen) {
        a.k.template load<ROWS, BLOCK>(k_tile, a.batch, a.kv_head, first_key, a.keys, a.head_dim);
        if (DK) a.v.template load<ROWS, BLOCK>(v_tile, a.batch, a.kv_head, first_key, a.keys, a.value_dim);
    }
    fetch(next, 0);
    KeyGradients<T, MASK, DK ? D : 8, DV ? E : 8, DK, DV> dkv{a, first_key + warp_row};
    for (int stage = 0; next.head <= last_head;) {
        const Query first = next;
        const bool has_more = first.position + N < seers.end;
        next = has_more ? Query{first.head, first.position + N} : Query{first.head + 1, seers.first};
        const bool is_unmasked = seers.is_plain() && dkv.template is_seen_by_all<N>(first);
        stream_tile<N>(stage, [&](int to) { fetch(next, to); }, [&] {
            const auto q_tile = q_tiles.from_row(stage);
            const auto cotangent_tile = cotangents.from_row(stage);
            Fragment<N> weights, d_scores;
            gemm_nt(weights, k_tile, warp_row, q_tile);
            if constexpr (DK) gemm_nt(d_scores, v_tile, warp_row, cotangent_tile);
            if (is_unmasked && dkv.template are_precise<N>(statistics + stage))
                dkv.take_plain(weights, d_scores, statistics + stage);
            else dkv.take(weights, d_scores, statistics + stage, first, seers);
            if constexpr (D_MASK) dkv.store_scores(mask_gradient, d_scores, first);
            if constexpr (DV) gemm_nn_accumulate(dkv.v_sums, Weights<T, N>(weights), cotangent_tile);
            if constexpr (DK) gemm_nn_accumulate(dkv.k_sums, Weights<T, N>(d_scores), q_tile);
        });
    }
    dkv.store(g);
}
