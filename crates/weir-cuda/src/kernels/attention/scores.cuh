// What attention's kernels share: their arguments, masking, and the online softmax.
//
// With grouped-query attention (Ainslie et al., "GQA", arXiv:2305.13245), the queries of all the heads
// that share a KV head are the *rows* of one matrix, so keys and values are read once for all of them.
// A *pair* is a batch item and a KV head.

enum class Mask { None, Bools, Numbers };

constexpr f32 LOG2_E = 1.442695041f;
// Past every key.
constexpr int NO_KEY = 1 << 30;

// The score of a key that a query may not see: minus infinity.
INLINE f32 hidden() { return lowest<f32>(); }
// Where a running maximum of scores starts. It is finite, so that `hidden()` minus it is no NaN.
constexpr f32 FLOOR = -3.402823466e38f;

// What normalizes a row's weights. A row that sees no key has a total of 0, and gets zeros.
INLINE f32 normalizer(f32 total) { return total == 0 ? 0 : 1 / total; }

// Scores are multiplied by log2(e), for `ex2`. With an additive mask, whose numbers could overflow,
// they are half of that. Halving is exact, so a mask of 0 and -inf gives the bits of bools.
template <Mask MASK> constexpr f32 SCORE_UNIT = MASK == Mask::Numbers ? LOG2_E / 2 : LOG2_E;

INLINE f32 ex2(f32 power) {
    f32 result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

template <Mask MASK> INLINE f32 weight(f32 score, f32 largest) {
    return ex2(MASK == Mask::Numbers ? (score - largest) * 2 : score - largest);
}

// A score is kept as an unscaled part and a positive factor, which one FMA applies as it subtracts the
// row's largest score. That one is rounded, so where it is too large for this, the others must be too.
template <Mask MASK> INLINE bool needs_rounded_scores(f32 largest) {
    return fabsf(largest) >= 1024 * SCORE_UNIT<MASK>;
}

template <Mask MASK> INLINE f32 weight(f32 unscaled, f32 factor, f32 largest) {
    return weight<MASK>(fmaf(unscaled, factor, -largest), 0);
}

// An array over batch, heads, positions and one more axis.
template <class T> struct Heads {
    T* start;
    i64 batch_stride, head_stride, stride, last_stride;
    // Whether every row starts and ends at a multiple of 16 bytes.
    bool is_aligned;

    INLINE Heads(Args& in)
        : start(in.address<T>()), batch_stride(in.next()), head_stride(in.next()),
          stride(in.next()), last_stride(in.next()),
          is_aligned(((u64)start | in.next()) % 16 == 0) {}

    INLINE T* row(i64 batch, i64 head, int position) const {
        return start + batch * batch_stride + head * head_stride + position * stride;
    }

    // Starts to fill a tile with one head's positions from `first`, of the `count` that exist.
    template <int ROWS, int BLOCK, class To>
    INLINE void load(To tile, i64 batch, i64 head, int first, int count, int width) const {
        T* from = row(batch, head, first);
        const auto source = [&](u32 r) { return from + r * stride; };
        tile.template load<ROWS, BLOCK>(source, count - first, width, is_aligned);
    }
};

// The keys that a query, or any of several, may see. Kernels read no others, and they read the mask
// itself only if it has holes or numbers.
struct alignas(16) Span {
    int first = NO_KEY, end = 0;
    // Where tiles of keys are counted from.
    int origin = 0;
    // Whether the mask hides a key between those, and whether it adds other than 0 to any.
    bool has_holes = false, has_numbers = false;

    INLINE bool is_plain() const { return !has_holes && !has_numbers; }
    INLINE bool holds(int key) const { return key >= first && key < end; }
    INLINE bool holds(int key, int count) const { return key >= first && key + count <= end; }

    INLINE void include(Span other) {
        first = min(first, other.first), end = max(end, other.end);
        has_holes |= other.has_holes, has_numbers |= other.has_numbers;
    }

    // For a row of a mask that lets so many keys be seen.
    INLINE void set_holes_and_origin(int seen) { has_holes = seen < end - first, origin = end > 0 ? first : 0; }

    // Includes the spans of all the threads of a warp, or else of a block's x.
    template <bool WARP_ONLY> INLINE void include_all() {
        first = reduce<fold::Min, WARP_ONLY>(first), end = reduce<fold::Max, WARP_ONLY>(end);
        has_holes = reduce<fold::Max, WARP_ONLY>(has_holes);
        has_numbers = reduce<fold::Max, WARP_ONLY>(has_numbers);
    }

    template <class Fold, bool WARP_ONLY> static INLINE int reduce(int x) {
        if constexpr (WARP_ONLY) return reduce_lanes<Fold>(x, WARP);
        else return reduce_x<Fold>(x);
    }
};

INLINE bool hides(bool allowed) { return !allowed; }
template <class T> INLINE bool hides(T added) { return widen(added) == hidden(); }

// The span of one row of a mask, by a warp or else by a block's x.
template <bool WARP_ONLY, class M> INLINE Span span_of_mask(const M* row, i64 stride, int keys) {
    constexpr int V = 16 / sizeof(M);
    const int thread = WARP_ONLY ? lane() : threadIdx.x, threads = WARP_ONLY ? WARP : blockDim.x;
    Span span;
    int count = 0;
    for (int key = thread * V; key < keys; key += threads * V) {
        Pack<M, V> given;
        if (stride == 1) given.load(row + key, keys - key);
        else given.load(row + key * stride, keys - key, stride);
        u32 seen = 0;
        UNROLL for (int j = 0; j < V; ++j) {
            const bool is_seen = j < keys - key && !hides(given.get(j));
            seen |= (u32)is_seen << j;
            if constexpr (!same<M, bool>) span.has_numbers |= is_seen && widen(given.get(j)) != 0;
        }
        if (seen != 0) span.include({key + __ffs(seen) - 1, key + 32 - __clz(seen)});
        count += __popc(seen);
    }
    span.template include_all<WARP_ONLY>();
    span.set_holes_and_origin(Span::reduce<fold::Sum, WARP_ONLY>(count));
    return span;
}

// The factor of a call's scores. Usually their unscaled part is q . k. Where the scale is not positive, or
// a mask adds numbers, that part takes the scale's sign and exponent, which changes no weight's bits.
template <Mask MASK> struct Scaling {
    f32 factor, exponent;
    bool is_split;

    INLINE Scaling(f32 scale, Span span) : factor(scale * SCORE_UNIT<MASK>) {
        is_split = !(factor > 0) || MASK == Mask::Numbers && span.has_numbers;
        exponent = factor != factor ? factor : from_bits<f32>(to_bits(factor) & 0xff800000);
        if (is_split) factor = from_bits<f32>(to_bits(factor) & 0x007fffff | to_bits(1.0f));
    }

    template <int N> INLINE void prepare(Fragment<N>& products) const {
        if (is_split) products.each([&](f32& product, int, int) { product *= exponent; });
    }

    // An unscaled score with a mask's element applied. Minus infinity hides even one that is not finite.
    template <class M> INLINE f32 masked(f32 score, M given) const {
        if constexpr (MASK == Mask::Numbers)
            score = fmaf(widen(given), __fdividef(SCORE_UNIT<MASK>, factor), score);
        return hides(given) ? hidden() : score;
    }
};

struct Query {
    i64 head;
    int position;
};

template <class T, Mask MASK> struct Attention {
    typedef typename Choose<MASK == Mask::Bools, bool, T>::type MaskElement;

    Heads<T> q, k, v, out, sinks;
    Heads<MaskElement> mask;
    // What `masks.cu` has found: each query's span, and for each pair whether any query sees a key.
    // If a pair's queries share one row of the mask, `used` is absent, and `spans` may be.
    Heads<Span> spans;
    Heads<bool> used;
    bool has_sinks;
    int keys, queries, head_dim, value_dim, window_right, window_left;
    f32 scale;
    // Each pair has `blocks` thread blocks. The grid takes `l2_pairs` pairs at a time, so that their keys
    // and values stay in L2.
    u32 pairs, kv_heads, gqa_ratio;
    u64 gqa_ratio_magic;
    u32 blocks, l2_pairs;
    i64 pair, batch, kv_head;
    // Which of its pair's blocks this is.
    int block;
    // Every query's span, where `spans` is absent.
    Span common_span;

    INLINE Attention(Args& in)
        : q(in), k(in), v(in), out(in), sinks(in), mask(in), spans(in), used(in), has_sinks(in.next()),
          keys(in.next()), queries(in.next()), head_dim(in.next()), value_dim(in.next()),
          window_right(in.next()), window_left(in.next()), scale(from_bits<f32>(in.next())),
          pairs(in.next()), kv_heads(in.next()), gqa_ratio(in.next()),
          gqa_ratio_magic(in.next()), blocks(in.next()), l2_pairs(in.next()), common_span{0, keys} {
        locate(blockIdx.x);
    }

    // Finds the pair, and the block within it, for a block's number in the grid.
    INLINE void locate(u32 number) {
        const u32 first = number / (l2_pairs * blocks) * l2_pairs, count = min(l2_pairs, pairs - first);
        number -= first * blocks;
        block = number / count, pair = first + number % count;
        batch = (u32)pair / kv_heads, kv_head = (u32)pair % kv_heads;
    }

    INLINE bool has_spans() const { return MASK != Mask::None && spans.start; }
    INLINE const MaskElement* common_mask() const { return mask.row(batch, kv_head * gqa_ratio, 0); }

    // Comes before any use of a span.
    INLINE void find_common_span() {
        if constexpr (MASK != Mask::None)
            if (!has_spans()) common_span = span_of_mask<true>(common_mask(), mask.last_stride, keys);
    }

    INLINE int rows() const { return queries * (int)gqa_ratio; }

    INLINE Query query(u32 row) const {
        const u32 in_group = divide(row, gqa_ratio, gqa_ratio_magic);
        return {kv_head * gqa_ratio + in_group, (int)row};
    }

    template <class Element> INLINE Element* row_of(const Heads<Element>& array, Query query) const {
        return array.row(batch, query.head, query.position);
    }

    INLINE f32 sink(Query query) const {
        return has_sinks ? widen(*row_of(sinks, query)) * SCORE_UNIT<MASK> : hidden();
    }

    // The key at a query's own position. The last query stands at the last key.
    INLINE int own_key(int position) const { return position + keys - queries; }

    INLINE Span mask_span(Query query) const { return has_spans() ? *row_of(spans, query) : common_span; }

    // The part of a span that the causal or sliding window leaves to the positions `first..=last`.
    INLINE Span in_window(Span span, int first, int last) const {
        span.first = max(span.first, own_key(first) - window_left + 1);
        span.end = min(span.end, own_key(last) + window_right + 1);
        if (span.first >= span.end) span.first = NO_KEY, span.end = 0;
        return span;
    }

    INLINE Span span(Query query) const {
        return in_window(mask_span(query), query.position, query.position);
    }

    INLINE MaskElement mask_at(Query query, int key) const {
        return row_of(mask, query)[min(key, keys - 1) * mask.last_stride];
    }

    // Starts to fill a tile with the keys or the values from `key` on, if `span` reaches it. Those
    // that no query sees become zeros, since a weight of 0 would not cancel a NaN.
    template <int N, int BLOCK, int W>
    INLINE void load(Tile<T, W, false> tile, const Heads<T>& array, int width, Span span, int key) const {
        if (key >= span.end) return;
        const T* from = array.row(batch, kv_head, key);
        if (array.is_aligned && width == W && !span.has_holes)
            return load_row_range<N, BLOCK>(tile, from, array.stride, span.first - key, span.end - key);
        _Pragma("unroll 1") for (u32 n = threadIdx.x % BLOCK; n < N * tile.STEPS; n += BLOCK) {
            const int row = n / tile.STEPS, column = n % tile.STEPS * tile.STEP;
            copy_step(tile.at(row, column), from + row * array.stride + column,
                      is_read(span, key + row) ? width - column : 0, array.is_aligned);
        }
    }

    // Starts to bring the keys and values `first..end` to L2, if they lie in a row as in a KV cache.
    template <int N> INLINE void prefetch(int first, int end) const {
        if (threadIdx.x != 0 || k.stride != head_dim || v.stride != value_dim) return;
        if (!k.is_aligned || !v.is_aligned) return;
        for (int key = first; key < end; key += N) {
            prefetch_l2(k.row(batch, kv_head, key), min(N, end - key) * head_dim * sizeof(T));
            prefetch_l2(v.row(batch, kv_head, key), min(N, end - key) * value_dim * sizeof(T));
        }
    }

    // Whether a key is in the span, and some query sees it.
    INLINE bool is_read(Span span, int key) const {
        if (!span.holds(key)) return false;
        if (MASK == Mask::None || !span.has_holes) return true;
        if (used.start) return used.row(batch, kv_head, 0)[key];
        return !hides(common_mask()[key * mask.last_stride]);
    }
};

// A block's ROWS rows of queries. A `Fragment` gives a thread two rows, and the first LIVE are in use.
template <class T, Mask MASK, int ROWS, int LIVE = 2> struct QueryRows {
    const Attention<T, MASK>& a;
    int first_row, in_block, warp_row;
    Span spans[LIVE];

    // The last rows come first, since under a causal mask they take longest.
    INLINE QueryRows(const Attention<T, MASK>& a, int number, int warp_row)
        : a(a), first_row(((a.rows() - 1) / ROWS - number) * ROWS),
          in_block(min(ROWS, a.rows() - first_row)), warp_row(warp_row) {
        UNROLL for (int i = 0; i < LIVE; ++i) spans[i] = a.span(query(i));
    }

    // Rows past the end stand for the last.
    INLINE int clamped(int r) const { return first_row + min(r, in_block - 1); }
    INLINE int row(int i) const { return clamped(warp_row + Fragment<8>::row(i)); }
    INLINE Query query(int i) const { return a.query(row(i)); }
    INLINE bool exists(int i) const { return warp_row + Fragment<8>::row(i) < in_block; }

    template <int BLOCK, class To> INLINE void load(To tile, const Heads<T>& array, int width) const {
        _Pragma("unroll 2") for (u32 r = threadIdx.x % BLOCK / 8; r < ROWS; r += BLOCK / 8) {
            const T* from = a.row_of(array, a.query(clamped(r)));
            UNROLL for (u32 first = 0; first < tile.STEPS; first += 8) {
                const int column = (first + threadIdx.x % 8) * tile.STEP;
                if (column < tile.STEPS * tile.STEP)
                    copy_step(tile.at(r, column), from + column, width - column, array.is_aligned);
            }
        }
    }

    // The span of the rows with the lowest origin from `origin` on. Its own is NO_KEY if none is left.
    INLINE Span span_from(int origin) const {
        Span all;
        if (!a.has_spans()) {
            all = a.in_window(a.common_span, a.query(first_row).position, a.query(clamped(ROWS)).position);
            all.origin = all.origin < origin ? NO_KEY : all.origin;
            return all;
        }
        Span own[(ROWS + WARP - 1) / WARP];
        all.origin = NO_KEY;
        UNROLL for (int r = 0; r < ROWS; r += WARP) {
            own[r / WARP] = a.span(a.query(clamped(r + lane())));
            if (own[r / WARP].origin >= origin) all.origin = min(all.origin, own[r / WARP].origin);
        }
        all.origin = reduce_lanes<fold::Min>(all.origin, WARP);
        UNROLL for (const Span& span : own) if (span.origin == all.origin) all.include(span);
        all.template include_all<true>();
        return all;
    }

    // The keys that each row sees, but for holes that all of them share.
    INLINE Span seen_by_all() const {
        if (!a.has_spans())
            return a.in_window(a.common_span, a.query(clamped(ROWS)).position, a.query(first_row).position);
        int first = 0, end = NO_KEY;
        UNROLL for (int r = 0; r < ROWS; r += WARP) {
            const Span own = a.span(a.query(clamped(r + lane())));
            first = max(first, own.first), end = own.has_holes && a.used.start ? 0 : min(end, own.end);
        }
        return {reduce_lanes<fold::Max>(first, WARP), reduce_lanes<fold::Min>(end, WARP)};
    }

    // Rows go through the keys together if they share an origin, as all do but in packed documents.
    // This calls `pass` with the span of each such set.
    template <class Pass> INLINE void each_pass(Pass pass) const {
        if constexpr (MASK == Mask::None) pass(span_from(0));
        else for (int origin = 0;;) {
            const Span all = span_from(origin);
            if (all.origin == NO_KEY) break;
            pass(all);
            origin = all.origin + 1;
        }
    }

    INLINE bool is_in(Span pass, int i) const { return exists(i) && spans[i].origin == pass.origin; }

    // Turns q . k into unscaled scores, for the keys from `key` on. It calls `after_masking` unless it
    // sees at once that none is hidden.
    template <int N, class After>
    INLINE void score(Fragment<N>& scores, Span pass, int key, After after_masking) const {
        const Scaling<MASK> scaling(a.scale, pass);
        const bool reads_mask = MASK != Mask::None && !pass.is_plain();
        const bool sees_all = spans[0].holds(key, N) & spans[LIVE - 1].holds(key, N);
        if (sees_all & !reads_mask & !scaling.is_split) return;
        scaling.prepare(scores);
        UNROLL for (int i = 0; i < LIVE; ++i) {
            if (reads_mask) {
                const Query own = query(i);
                UNROLL for (int j = 0; j < scores.COLUMNS; ++j) {
                    f32& score = scores.at(i, j);
                    score = scaling.masked(score, a.mask_at(own, key + scores.column(j)));
                }
            }
            const u32 seen = columns_before(spans[i].end - key) & ~columns_before(spans[i].first - key);
            UNROLL for (int j = 0; j < scores.COLUMNS; ++j)
                scores.at(i, j) = seen & 1u << j ? scores.at(i, j) : hidden();
        }
        after_masking();
    }

    template <int N> INLINE void score(Fragment<N>& scores, Span pass, int key) const {
        score(scores, pass, key, [] {});
    }

    // A bit for each of a thread's columns of a `Fragment`, up to 32, that comes before `end`.
    static INLINE u32 columns_before(int end) {
        const u32 past = max(end - Fragment<8>::column(0), 0);
        return __funnelshift_lc(~0u, 0, past / 8 * 2 + min(past % 8, 2u));
    }
};

// The first key of the first tile that holds some of a span.
template <int N> INLINE int first_tile(Span span) {
    return span.origin + (span.first - span.origin) / N * N;
}

// Four neighbouring lanes share each row of a `Fragment`.
INLINE f32 quad_sum(f32 x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

INLINE f32 quad_max(f32 x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

// The online softmax of a thread's rows (Milakov and Gimelshein, arXiv:1805.02867). A total covers
// only the thread's own columns. A tile that is all hidden changes no bit.
template <Mask MASK, int LIVE = 2> struct Softmax {
    f32 largest[2] = {FLOOR, FLOOR}, total[2] = {};
    // For the current tile: the factor of each row's scores, and what its earlier weights shrink by.
    f32 factors[2], decays[2];

    // Takes in a tile's largest scores.
    template <int N> INLINE void survey(Fragment<N>& scores, Scaling<MASK> scaling) {
        bool rounds_any = false;
        UNROLL for (int i = 0; i < LIVE; ++i) {
            f32 two[2] = {scores.at(i, 0), scores.at(i, 1)};
            UNROLL for (int j = 2; j < scores.COLUMNS; ++j) two[j % 2] = fmaxf(two[j % 2], scores.at(i, j));
            const f32 top = fmaxf(largest[i], quad_max(fmaxf(two[0], two[1])) * scaling.factor);
            decays[i] = weight<MASK>(largest[i], top), largest[i] = top, factors[i] = scaling.factor;
            rounds_any |= needs_rounded_scores<MASK>(top);
        }
        if (!rounds_any) return;
        UNROLL for (int i = 0; i < LIVE; ++i) {
            const bool rounds = needs_rounded_scores<MASK>(largest[i]);
            UNROLL for (int j = 0; j < scores.COLUMNS; ++j) scores.at(i, j) *= rounds ? scaling.factor : 1;
            if (rounds) factors[i] = 1;
        }
    }

    // Then turns its scores into weights.
    template <int N> INLINE void weigh(Fragment<N>& scores) {
        UNROLL for (int i = 0; i < LIVE; ++i) {
            f32 added[2] = {};
            UNROLL for (int j = 0; j < scores.COLUMNS; ++j) {
                const f32 each = scores.at(i, j) = weight<MASK>(scores.at(i, j), factors[i], largest[i]);
                added[j % 2] = j < 2 ? each : added[j % 2] + each;
            }
            total[i] = fmaf(total[i], decays[i], added[0] + added[1]);
        }
    }

    // And rescales the sums that the earlier weights went into.
    template <int C> INLINE void rescale(Fragment<C>& sums) const {
        UNROLL for (int i = 0; i < LIVE; ++i)
            UNROLL for (int j = 0; j < sums.COLUMNS; ++j) sums.at(i, j) *= decays[i];
    }

    template <int N, int C>
    INLINE void take(Fragment<N>& scores, Scaling<MASK> scaling, Fragment<C>& sums) {
        survey(scores, scaling), weigh(scores), rescale(sums);
    }
};
