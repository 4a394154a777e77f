// The kernels of `forward.cu` and `backward.cu`, on the pipeline of `pipeline.cuh`.

// In a turn a warpgroup starts this tile's scores, and then the last tile's weights times its values.
// So the softmax starts during the second product. In the ring, keys are a tile ahead of values.
template <class T, Mask MASK, int D, int E, int N, int SEGMENT, int JOBS, int SLOTS, int SHARED_STASH>
INLINE void pipelined_attention(Args in, u64 launch_flags) {
    typedef SwizzledTile<T, KEPT_ROWS, D> Queries;
    // Reading a mask takes registers too.
    constexpr bool IN_REGISTERS = fits_registers(E + N + (MASK == Mask::None ? 0 : 64), D + N);
    Pipeline<T, MASK, D, E, N, Queries::BYTES, JOBS, SLOTS> p(in);
    typedef typename decltype(p)::Rows Rows;
    const auto& a = p.a;

    const auto feed = [&] {
        const Rows rows(a, a.block, 0);
        rows.each_pass([&](Span pass) {
            p.post(pass, [&](u32 slot) {
                p.copy_queries(p.kept.template tile<Queries>(slot), rows, a.q, a.head_dim);
            });
            if (pass.end == 0) return;
            const int start = first_tile<N>(pass);
            for (int key = start - N; key < pass.end; key += N) {
                if (key + N < pass.end) p.stream_keys(key + N);
                if (key >= start) p.stream_values(key);
            }
        });
    };
    p.template run<!IN_REGISTERS>(launch_flags, feed, [&](Span pass, u32 job, const Turns& turns) {
        const Rows rows(a, a.block, 16 * warp());
        const LeftRows<T, KEPT_ROWS, D, IN_REGISTERS> q(p.kept.template tile<Queries>(job));
        if (IN_REGISTERS || pass.end == 0) p.kept.release(job);
        typedef Segments<MASK, E, SHARED_STASH, CONSUMER_WARPS * WARP> Merged;
        typename Merged::Local stash;
        Merged segments(rows, stash, p.ring.end());
        // TMA brings a tile whole, with the values that no query sees.
        const Span safe = pass.has_holes ? Span{} : rows.seen_by_all();
        const HiddenValues<T, MASK, KEPT_ROWS> hidden_values{rows, pass, safe};
        const auto take_values = [&](int key) {
            const u32 v = p.ring.take();
            p.clear(p.values(v), key, safe, turns, [&](int key) {
                if (safe.holds(key)) return false;
                if (a.is_read(pass, key)) p.shared().must_restore = true;
                return true;
            });
            return v;
        };
        Softmax<MASK> softmax;
        Fragment<E> sums;
        if (pass.end > 0) {
            const int start = first_tile<N>(pass);
            Fragment<N> scores;
            u32 k = p.ring.take();
            turns.take();
            start_gemm_nt(scores, q, p.keys(k));
            turns.pass();
            wait_for_products<0>(scores);
            p.ring.release(k);
            if (!IN_REGISTERS && start + N >= pass.end) p.kept.release(job);
            rows.score(scores, pass, start);
            softmax.survey(scores, {a.scale, pass}), softmax.weigh(scores);
            Weights<T, N> weights(scores);
            int key = start + N;
            bool starts_segment = true;
            if (key < pass.end) k = p.ring.take();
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
                softmax.survey(scores, {a.scale, pass});
                if (key + N < pass.end) k = p.ring.take();
                wait_for_products<0>(sums);
                p.ring.release(v);
                softmax.weigh(scores);
                weights = scores;
                if (starts_segment) segments.put_away(sums);
                else softmax.rescale(sums);
            }
            const u32 v = take_values(key - N);
            sums.pin();
            start_gemm_nn(sums, weights, p.values(v), !starts_segment), commit_products();
            wait_for_products<0>(sums);
            p.ring.release(v);
        }
        segments.finish(softmax, sums);
        if (uniform(p.shared().must_restore)) hidden_values.restore(sums, 0, 0);
        store_results(rows, pass, sums);
    });
}

// In a turn a warpgroup starts the last tile's share of dq, and then this tile's two products. Values
// come before keys in the ring, since they leave it sooner.
template <class T, Mask MASK, int D, int E, int N, int JOBS, int SLOTS>
INLINE void pipelined_attention_dq(Args in, u64 launch_flags) {
    typedef SwizzledTile<T, KEPT_ROWS, D> Queries;
    typedef SwizzledTile<T, KEPT_ROWS, E> Cotangents;
    constexpr bool IN_REGISTERS = fits_registers(D + 2 * N, D + E);
    static_assert(SLOTS >= 3);
    Pipeline<T, MASK, D, E, N, Queries::BYTES + Cotangents::BYTES, JOBS, SLOTS> p(in);
    typedef typename decltype(p)::Rows Rows;
    const Gradients<T> g(in);
    const auto& a = p.a;
    const auto queries = [&](u32 job) { return p.kept.template tile<Queries>(job); };
    const auto cotangents = [&](u32 job) { return p.kept.template tile<Cotangents>(job, Queries::BYTES); };

    const auto feed = [&] {
        const Rows rows(a, a.block, 0);
        rows.each_pass([&](Span pass) {
            p.post(pass, [&](u32 job) {
                p.copy_queries(queries(job), rows, a.q, a.head_dim);
                p.copy_queries(cotangents(job), rows, g.cotangent, a.value_dim);
            });
            // The forward pass's results come first, for `delta`.
            _Pragma("unroll 1") for (int r = 0; r < KEPT_ROWS; r += N)
                p.ring.fill([&](u32 slot) { p.copy_queries(p.values(slot), rows, a.out, a.value_dim, r); });
            for (int key = first_tile<N>(pass); key < pass.end; key += N)
                p.stream_values(key), p.stream_keys(key);
        });
    };
    p.template run<!IN_REGISTERS>(launch_flags, feed, [&](Span pass, u32 job, const Turns& turns) {
        const Rows rows(a, a.block, 16 * warp());
        const u32 outs[2] = {p.ring.take(), N < KEPT_ROWS ? p.ring.take() : 0};
        QueryGradient<T, MASK, D, KEPT_ROWS> dq(rows, g, [&](int i) {
            const u32 row = rows.warp_row + Fragment<8>::row(i);
            return share_of_dot<T, E>([&](int column, auto& out, auto& cotangent) {
                *(uint4*)out.words = *(uint4*)p.values(row < N ? outs[0] : outs[1]).at(row % N, column);
                *(uint4*)cotangent.words = *(uint4*)cotangents(job).at(row, column);
            });
        });
        UNROLL for (int n = 0; n < KEPT_ROWS / N; ++n) p.ring.release(outs[n]);
        const LeftRows<T, KEPT_ROWS, D, IN_REGISTERS> q(queries(job));
        const LeftRows<T, KEPT_ROWS, E, IN_REGISTERS> cotangent(cotangents(job));
        if (IN_REGISTERS || pass.end == 0) p.kept.release(job);
        if (pass.end > 0) {
            u32 k = 0;
            Weights<T, N> weights;
            const auto add = [&](u32 slot) {
                start_gemm_nn(dq.sums, weights, p.keys(slot)), commit_products();
            };
            const auto step = [&](int key, bool is_first) {
                Fragment<N> scores, d_scores;
                // A gradient of 0 would not cancel a key's NaN.
                const auto take_keys = [&] {
                    k = p.ring.take();
                    p.clear(p.keys(k), key, pass.has_holes ? Span{} : pass, turns,
                            [&](int key) { return !a.is_read(pass, key); });
                };
                const u32 last = k, v = p.ring.take();
                if (SLOTS > 3) take_keys();
                turns.take();
                if (!is_first) add(last);
                start_gemm_nt(d_scores, cotangent, p.values(v));
                if (!is_first) wait_for_products<1>(dq.sums), p.ring.release(last);
                // With three slots, these keys wait for the one that the last values had.
                if (SLOTS == 3) take_keys();
                start_gemm_nt(scores, q, p.keys(k));
                turns.pass();
                wait_for_products<1>(d_scores);
                p.ring.release(v);
                dq.center(d_scores);
                wait_for_products<0>(scores);
                if (!IN_REGISTERS && key + N >= pass.end) p.kept.release(job);
                weights = dq.take(scores, d_scores, pass, key);
                dq.sums.pin();
            };
            const int start = first_tile<N>(pass);
            step(start, true);
            for (int key = start + N; key < pass.end; key += N) step(key, false);
            add(k);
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
    constexpr int SUMS = DK * D + DV * E;
    constexpr bool IN_REGISTERS = fits_registers(SUMS + (1 + DK) * N, D + DK * E);
    // Whether the last tile's weights may stay in registers beside both of this tile's products.
    constexpr bool ROOMY = !DK || SUMS <= 128;
    static_assert(SLOTS >= 3 + DV);
    // A tile's statistics are read before its queries leave the ring.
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

    const auto stream = [&](int head, int first) {
        const u32 to = shared_address(next_statistics());
        const u32 bytes = min(N, a.queries - first) * sizeof(RowStatistics);
        const auto copy_statistics = [&](MBarrier done) {
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                         "[%0], [%1], %2, [%3];" :: "r"(to), "l"(g.statistics.row(a.batch, head, 0) + first),
                         "r"(bytes), "r"(done.address) : "memory");
        };
        p.template stream<Cotangents>(g.cotangent, p.value_map, a.value_dim, head, first, a.queries);
        p.template stream<Queries>(a.q, p.key_map, a.head_dim, head, first, a.queries, bytes, copy_statistics);
    };
    const auto feed = [&] {
        const int first_key = a.block * KEPT_ROWS;
        const auto combine = [](Span& span) {
            __shared__ uint4 of_warps[LOADERS / WARP];
            span.include_all<true>();
            if (lane() == 0) (Span&)of_warps[loader() / WARP] = span;
            sync_loaders();
            UNROLL for (const uint4& other : of_warps) span.include((const Span&)other);
        };
        const Span seers = queries_of(a, first_key, first_key + KEPT_ROWS, loader(), LOADERS, combine);
        p.post(seers, [&](u32 job) {
            if (seers.first >= seers.end) return;
            p.copy_positions(keys(job), a.k, a.head_dim, a.kv_head, first_key, a.keys);
            if (DK) p.copy_positions(values(job), a.v, a.value_dim, a.kv_head, first_key, a.keys);
        });
        if (seers.first >= seers.end) return;
        for (int first = last_tile(seers); first >= seers.first; first -= N)
            for (u32 head = 0; head < a.gqa_ratio; ++head) stream(a.kv_head * a.gqa_ratio + head, first);
    };
    p.template run<!IN_REGISTERS>(launch_flags, feed, [&](Span seers, u32 job, const Turns& turns) {
        const int own_key = a.block * KEPT_ROWS + 16 * warp();
        KeyGradients<T, MASK, DK ? D : 8, DV ? E : 8, DK, DV> dkv{a, own_key};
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
                const bool is_unmasked =
                    (MASK == Mask::None || seers.is_plain()) && dkv.template is_seen_by_all<N>(from);
                if (++head == a.gqa_ratio) head = 0, first -= N;
                Fragment<N> exact, d_exact;
                const u32 next_cotangent = p.ring.take();
                u32 next_q = SLOTS > 3 ? p.ring.take() : 0;
                turns.take();
                if (!is_first) add();
                if constexpr (DK) {
                    start_gemm_nt(d_exact, v, p.values(next_cotangent));
                    if (!is_first && !ROOMY) wait_for_products<1>(dkv.k_sums, dkv.v_sums);
                    if (SLOTS == 3) {
                        if (!is_first) release();
                        next_q = p.ring.take();
                    }
                }
                start_gemm_nt(exact, k, p.keys(next_q));
                turns.pass();
                const RowStatistics* statistics = next_statistics();
                const bool is_plain = is_unmasked & dkv.template are_precise<N>(statistics);
                if (ROOMY && !is_first) wait_for_products<1 + DK>(dkv.k_sums, dkv.v_sums);
                if (SLOTS > 3 && !is_first) release();
                q = next_q, cotangent = next_cotangent;
                if (!DV) wait_for_products<1>(d_exact), p.ring.release(cotangent);
                wait_for_products<0>(exact);
                if constexpr (DK) d_exact.pin();
                if (!IN_REGISTERS && first < seers.first) p.kept.release(job);
                const auto round = [&] {
                    if constexpr (DV) weights = exact;
                    if constexpr (DK) d_scores = d_exact;
                };
                if (is_plain) dkv.take_plain(exact, d_exact, statistics), round();
                else dkv.take(exact, d_exact, statistics, from, seers), round();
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
