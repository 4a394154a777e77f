// The kernels of `forward.cu` and `backward.cu`, on the pipeline of `pipeline.cuh`.

// In a turn a warpgroup starts the next tile's scores, and then this tile's weights times its values.
// So the next softmax overlaps the second product too.
template <class T, Mask MASK, int D, int E, int N, int SEGMENT, int JOBS, int SLOTS, bool SHARED_STASH>
INLINE void pipelined_attention(Args in, u64 launch_flags) {
    typedef SwizzledTile<T, KEPT_ROWS, D> Queries;
    constexpr bool IN_REGISTERS = QREG && D + 2 * E + 3 * N <= (MASK == Mask::None ? 768 : 640);
    Pipeline<T, MASK, D, E, N, Queries::BYTES, JOBS, SLOTS> p(in);
    typedef typename decltype(p)::Rows Rows;
    const auto& a = p.a;

    // Whether a tile of any job so far had values cleared. Either warpgroup may have found them.
    __shared__ volatile u32 has_cleared;
    if (threadIdx.x == 0) has_cleared = false;

    const auto feed = [&] {
        const Rows rows(a, a.block, 0);
        rows.each_pass([&](Span pass) {
            p.post(pass, [&](u32 slot) {
                p.copy_queries(p.kept.template tile<Queries>(slot), rows, a.q, a.head_dim);
            });
            if (pass.end == 0) return;
            const int start = first_tile<N>(pass);
            for (int key = start - N; key < pass.end; key += N) {
                if (key + N < pass.end) p.stream_keys(pass, key + N);
                if (key >= start) p.stream_values(pass, key);
            }
        });
    };
    p.template run<!IN_REGISTERS>(launch_flags, feed, [&](Span pass, u32 job, const Turns& turns) {
        const Rows rows(a, a.block, 16 * warp());
        const LeftRows<T, KEPT_ROWS, D, IN_REGISTERS> q(p.kept.template tile<Queries>(job));
        if (IN_REGISTERS || pass.end == 0) p.kept.release(job);
        float4 stash[SHARED_STASH ? 1 : E / 8];
        Segments<MASK, E, SHARED_STASH ? CONSUMER_WARPS * WARP : 1> segments(
            rows, SHARED_STASH ? (float4*)p.ring.end() + threadIdx.x : in_local_memory(stash, a));
        const HiddenValues<T, MASK, KEPT_ROWS> hidden_values{rows, pass};
        Softmax<MASK> softmax;
        Fragment<E> sums;
        if (pass.end > 0) {
            const int start = first_tile<N>(pass);
            const auto take_values = [&](int key) {
                const u32 v = p.ring.take(p.is_by_tma(pass, key));
                if (hidden_values.may_be_in(key, N)) {
                    hidden_values.template clear<N, E, 4 * WARP>(p.values(v), key, [&] {
                        has_cleared = true;
                        __threadfence_block();
                    });
                    turns.sync_warpgroup();
                    if (has_cleared) fence_async_proxy();
                }
                return v;
            };
            Fragment<N> scores;
            u32 k = p.ring.take(p.is_by_tma(pass, start));
            turns.take();
            start_gemm_nt(scores, q, p.keys(k));
            turns.pass();
            wait_for_products<0>(scores);
            p.ring.release(k);
            if (!IN_REGISTERS && start + N >= pass.end) p.kept.release(job);
            rows.score(scores, pass, start);
            softmax.weigh(scores);
            Weights<T, N> weights(scores);
            int key = start + N;
            bool starts_segment = true;
            if (key < pass.end) k = p.ring.take(p.is_by_tma(pass, key));
            for (; key < pass.end; key += N) {
                const u32 v = take_values(key - N);
                sums.pin();
                turns.take();
                start_gemm_nt(scores, q, p.keys(k));
                start_gemm_nn(sums, weights, p.values(v), !starts_segment), commit_products();
                turns.pass();
                starts_segment = (u32)(key - pass.origin) % SEGMENT == 0;
                if (starts_segment) segments.end(softmax);
                wait_for_products<1>(scores);
                p.ring.release(k);
                if (!IN_REGISTERS && key + N >= pass.end) p.kept.release(job);
                rows.score(scores, pass, key);
                softmax.weigh(scores);
                scores.pin();
                // The branch also keeps ptxas from moving the next wait above the softmax.
                if (key + N < pass.end) k = p.ring.take(p.is_by_tma(pass, key + N));
                wait_for_products<0>(sums);
                p.ring.release(v);
                weights = Weights<T, N>(scores);
                if (starts_segment) segments.put_away(sums);
                else if (!LAZY || __any_sync(ALL_LANES, softmax.factors[0] != 1 || softmax.factors[1] != 1)) softmax.rescale(sums);
            }
            const u32 v = take_values(key - N);
            sums.pin();
            start_gemm_nn(sums, weights, p.values(v), !starts_segment), commit_products();
            wait_for_products<0>(sums);
            p.ring.release(v);
        }
        segments.finish(softmax, sums);
        if (uniform(has_cleared)) hidden_values.restore(sums, 0, 0);
        store_results(rows, pass, sums);
    });
}

// In a turn a warpgroup starts the last tile's share of dq, and then this tile's two products. Values
// come before keys in the ring, since they leave it sooner.
template <class T, Mask MASK, int D, int E, int N, int JOBS, int SLOTS>
INLINE void pipelined_attention_dq(Args in, u64 launch_flags) {
    typedef SwizzledTile<T, KEPT_ROWS, D> Queries;
    typedef SwizzledTile<T, KEPT_ROWS, E> Cotangents;
    constexpr bool IN_REGISTERS = QREG && 3 * D + E + 4 * N <= 768;
    Pipeline<T, MASK, D, E, N, Queries::BYTES + Cotangents::BYTES, JOBS, SLOTS> p(in);
    typedef typename decltype(p)::Rows Rows;
    const Gradients<T> g(in);
    const auto& a = p.a;
    const auto queries = [&](u32 job) { return p.kept.template tile<Queries>(job); };
    const auto cotangents = [&](u32 job) { return p.kept.template tile<Cotangents>(job, Queries::BYTES); };

    const auto feed = [&] {
        const Rows rows(a, a.block, 0);
        if (a.out.is_aligned) prefetch_l2(a.row_of(a.out, a.query(rows.clamped(loader()))), a.value_dim * sizeof(T));
        rows.each_pass([&](Span pass) {
            p.post(pass, [&](u32 job) {
                p.copy_queries(queries(job), rows, a.q, a.head_dim);
                p.copy_queries(cotangents(job), rows, g.cotangent, a.value_dim);
            });
            for (int key = first_tile<N>(pass); key < pass.end; key += N)
                p.stream_values(pass, key), p.stream_keys(pass, key);
        });
    };
    p.template run<!IN_REGISTERS>(launch_flags, feed, [&](Span pass, u32 job, const Turns& turns) {
        const Rows rows(a, a.block, 16 * warp());
        QueryGradient<T, MASK, D, E, KEPT_ROWS> dq(rows, g);
        const LeftRows<T, KEPT_ROWS, D, IN_REGISTERS> q(queries(job));
        const LeftRows<T, KEPT_ROWS, E, IN_REGISTERS> cotangent(cotangents(job));
        if (IN_REGISTERS || pass.end == 0) p.kept.release(job);
        if (pass.end > 0) {
            u32 k;
            // Finds the gradients of a tile's scores. `before` starts an earlier product, if there is one.
            const auto step = [&](int key, bool is_first, auto before) {
                Fragment<N> scores, d_scores;
                const u32 v = p.ring.take(p.is_by_tma(pass, key));
                turns.take();
                before();
                start_gemm_nt(d_scores, cotangent, p.values(v));
                if (!is_first) wait_for_products<1>(dq.sums), p.ring.release(k);
                k = p.ring.take(p.is_by_tma(pass, key));
                start_gemm_nt(scores, q, p.keys(k));
                turns.pass();
                wait_for_products<1>(d_scores);
                p.ring.release(v);
                dq.center(d_scores);
                wait_for_products<0>(scores);
                if (!IN_REGISTERS && key + N >= pass.end) p.kept.release(job);
                const Weights<T, N> result = dq.take(scores, d_scores, pass, key);
                dq.sums.pin();
                return result;
            };
            const int start = first_tile<N>(pass);
            Weights<T, N> d_scores = step(start, true, [] {});
            const auto add = [&] { start_gemm_nn(dq.sums, d_scores, p.keys(k)), commit_products(); };
            for (int key = start + N; key < pass.end; key += N) d_scores = step(key, false, add);
            add();
            wait_for_products<0>(dq.sums);
            p.ring.release(k);
        }
        dq.store(pass);
    });
}

// The same order of work, with keys kept. Queries stream from the last position down, so that blocks
// which start together read the same ones. Their statistics come with them, into buffers after the ring.
template <class T, Mask MASK, int D, int E, int N, int JOBS, int SLOTS, bool DK, bool DV>
INLINE void pipelined_attention_dkv(Args in, u64 launch_flags) {
    typedef SwizzledTile<T, KEPT_ROWS, D> KeptKeys;
    typedef SwizzledTile<T, KEPT_ROWS, E> KeptValues;
    constexpr bool IN_REGISTERS = QREG && (D + DK * E) + 2 * (DK * D + DV * E) + (2 + 2 * DK) * N <= 768;
    constexpr int RECORDS = (SLOTS + 1) / 2 * N;
    Pipeline<T, MASK, D, E, N, KeptKeys::BYTES + DK * KeptValues::BYTES, JOBS, SLOTS> p(in);
    typedef typename decltype(p)::Keys Queries;
    typedef typename decltype(p)::Values Cotangents;
    const Gradients<T> g(in);
    const auto& a = p.a;
    const auto keys = [&](u32 job) { return p.kept.template tile<KeptKeys>(job); };
    const auto values = [&](u32 job) { return p.kept.template tile<KeptValues>(job, KeptKeys::BYTES); };
    u32 record = 0;
    const auto next_statistics = [&] {
        record = record + N == RECORDS ? 0 : record + N;
        return (RowStatistics*)p.ring.end() + record;
    };
    const auto last_tile = [](Span seers) { return seers.first + (seers.end - 1 - seers.first) / N * N; };
    const auto is_by_tma = [&](int first) { return p.has_maps && first + N <= a.queries; };

    const auto stream = [&](int head, int first) {
        RowStatistics* statistics = next_statistics();
        const RowStatistics* source = g.statistics.row(a.batch, head, 0) + first;
        if (is_by_tma(first)) {
            constexpr int BYTES = N * sizeof(RowStatistics);
            p.ring.fill_by_tma(Cotangents::BYTES, [&](u32 slot) {
                copy_by_tma(p.values(slot), g.cotangent, p.value_map, p.ring.full(slot), a.batch, head, first);
            });
            return p.ring.fill_by_tma(Queries::BYTES + BYTES, [&](u32 slot) {
                copy_by_tma(p.keys(slot), a.q, p.key_map, p.ring.full(slot), a.batch, head, first);
                asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                             "[%0], [%1], %2, [%3];" :: "r"(shared_address(statistics)), "l"(source),
                             "n"(BYTES), "r"(p.ring.full(slot).address) : "memory");
            });
        }
        const auto exists = [&](int r) { return first + r < a.queries; };
        const auto copy = [&](auto tile, const Heads<T>& array, int width) {
            copy_rows(tile, array, width, [&](int r) { return array.row(a.batch, head, first + r); }, exists);
        };
        p.ring.fill([&](u32 slot) { copy(p.values(slot), g.cotangent, a.value_dim); });
        p.ring.fill([&](u32 slot) {
            copy(p.keys(slot), a.q, a.head_dim);
            if (loader() < N) cp_async(statistics + loader(), source + loader(), exists(loader()));
        });
    };
    const auto feed = [&] {
        const int first_key = a.block * KEPT_ROWS;
        const Span seers = queries_of(a, first_key, first_key + KEPT_ROWS, loader(), LOADERS, [](Span& span) {
            __shared__ uint4 of_warps[LOADERS / WARP];
            span.include_all<true>();
            if (lane() == 0) (Span&)of_warps[loader() / WARP] = span;
            sync_loaders();
            UNROLL for (const uint4& other : of_warps) span.include((const Span&)other);
        });
        p.post(seers, [&](u32 job) {
            const auto copy = [&](auto tile, const Heads<T>& array, int width) {
                copy_rows(tile, array, width, [&](int r) { return array.row(a.batch, a.kv_head, first_key + r); },
                          [&](int r) { return first_key + r < a.keys; });
            };
            if (seers.first >= seers.end) return;
            copy(keys(job), a.k, a.head_dim);
            if (DK) copy(values(job), a.v, a.value_dim);
        });
        if (seers.first >= seers.end) return;
        for (int first = last_tile(seers); first >= seers.first; first -= N)
            for (u32 head = 0; head < a.gqa_ratio; ++head) stream(a.kv_head * a.gqa_ratio + head, first);
    };
    p.template run<!IN_REGISTERS>(launch_flags, feed, [&](Span seers, u32 job, const Turns& turns) {
        KeyGradients<T, MASK, DK ? D : 8, DV ? E : 8, DK, DV> dkv{a, a.block * KEPT_ROWS + 16 * (int)warp()};
        const LeftRows<T, KEPT_ROWS, D, IN_REGISTERS> k(keys(job));
        const LeftRows<T, KEPT_ROWS, E, IN_REGISTERS && DK> v(values(job));
        if (IN_REGISTERS || seers.first >= seers.end) p.kept.release(job);
        if (seers.first < seers.end) {
            u32 q, cotangent, head = 0;
            int first = last_tile(seers);
            Weights<T, N> weights, d_scores;
            const auto release = [&] {
                if (DV) p.ring.release(cotangent);
                p.ring.release(q);
            };
            const auto add = [&] {
                if constexpr (DV) start_gemm_nn(dkv.v_sums, weights, p.values(cotangent));
                if constexpr (DK) start_gemm_nn(dkv.k_sums, d_scores, p.keys(q));
                commit_products();
            };
            const auto step = [&](bool is_first) {
                const Query from{a.kv_head * a.gqa_ratio + head, first};
                const u32 seen = dkv.template seen_by<N>(from);
                if (++head == a.gqa_ratio) head = 0, first -= N;
                Fragment<N> exact, d_exact;
                const u32 next_cotangent = p.ring.take(is_by_tma(from.position));
                turns.take();
                if (!is_first) add();
                if constexpr (DK) {
                    start_gemm_nt(d_exact, v, p.values(next_cotangent));
                    if (!is_first) wait_for_products<1>(dkv.k_sums, dkv.v_sums), release();
                }
                const u32 next_q = p.ring.take(is_by_tma(from.position));
                start_gemm_nt(exact, k, p.keys(next_q));
                turns.pass();
                if (!DK && !is_first) wait_for_products<1>(dkv.v_sums), release();
                q = next_q, cotangent = next_cotangent;
                if (!DV) wait_for_products<1>(d_exact), p.ring.release(cotangent);
                wait_for_products<0>(exact);
                if constexpr (DK) d_exact.pin();
                if (!IN_REGISTERS && first < seers.first) p.kept.release(job);
                dkv.take(exact, d_exact, next_statistics(), from, seen, seers.is_plain());
                if constexpr (DV) weights = exact;
                if constexpr (DK) d_scores = d_exact;
            };
            dkv.k_sums.pin(), dkv.v_sums.pin();
            step(true);
            while (first >= seers.first) step(false);
            add();
            wait_for_products<0>(dkv.k_sums, dkv.v_sums);
            release();
        }
        dkv.store(g);
    });
}
