// The backward pass multiplies whole tiles, where a hidden pair's weight of 0 does not cancel a number
// that is not finite. So if its kernels have raised `Gradients::alarm`, this one sums each NaN of dq, dk
// and dv again, over only the pairs that are seen.

// A row of up to 256 numbers, across the lanes of a warp.
struct WarpRow {
    f32 items[8] = {};

    WarpRow() = default;
    template <class T> INLINE WarpRow(const T* from, int width) {
        UNROLL for (int j = 0; j < 8; ++j) if (column(j) < width) items[j] = widen(from[column(j)]);
    }

    static INLINE int column(int j) { return j * WARP + lane(); }

    INLINE f32 dot(const WarpRow& other) const {
        f32 sum = 0;
        UNROLL for (int j = 0; j < 8; ++j) sum = fmaf(items[j], other.items[j], sum);
        return reduce_lanes<fold::Sum>(sum, WARP);
    }

    // Whether it has a NaN where the other has none.
    INLINE bool has_more_nans(const WarpRow& other) const {
        bool has = false;
        UNROLL for (int j = 0; j < 8; ++j) has |= is_nan(items[j]) && !is_nan(other.items[j]);
        return __any_sync(ALL_LANES, has);
    }
};

// A warp mends one row: of dq if `own` is a row of queries, or else of dk or dv.
enum class Mended { Query, Key, Value };
template <class T, Mask MASK>
INLINE void mend_row(const Attention<T, MASK>& a, const Gradients<T>& g, Mended kind, int own) {
    const bool is_query = kind == Mended::Query, is_value = kind == Mended::Value;
    const int width = is_value ? a.value_dim : a.head_dim, others = is_query ? a.keys : a.rows();
    T* const to = is_query ? a.row_of(g.q, a.query(own))
                  : is_value ? g.v.row(a.batch, a.kv_head, own) : g.k.row(a.batch, a.kv_head, own);
    const WarpRow stored(to, width);
    WarpRow sums;
    if (!stored.has_more_nans(sums)) return;

    const auto sees = [&](Query query, int key) {
        return a.in_window({0, a.keys}, query.position, query.position).holds(key)
               && (MASK == Mask::None || !hides(a.mask_at(query, key)));
    };
    for (int first = 0; first < others; first += WARP) {
        const int mine = first + lane();
        const bool is_seen = mine < others && sees(a.query(is_query ? own : mine), is_query ? mine : own);
        for (u32 seen = __ballot_sync(ALL_LANES, is_seen); seen != 0; seen &= seen - 1) {
            const int other = first + __ffs(seen) - 1, key = is_query ? other : own;
            const Query query = a.query(is_query ? own : other);
            const WarpRow q(a.row_of(a.q, query), a.head_dim), k(a.k.row(a.batch, a.kv_head, key), a.head_dim);
            const WarpRow cotangent(a.row_of(g.cotangent, query), a.value_dim);
            const WarpRow v(a.v.row(a.batch, a.kv_head, key), a.value_dim);
            const RowStatistics s = *a.row_of(g.statistics, query);
            f32 score = q.dot(k) * (a.scale * SCORE_UNIT<MASK>);
            if constexpr (MASK == Mask::Numbers) score = fmaf(widen(a.mask_at(query, key)), SCORE_UNIT<MASK>, score);
            // Rounded in another order, a score may pass the largest.
            f32 factor = weight<MASK>(score > s.largest ? s.largest : score, s.largest) * s.inverse_total;
            if (!is_value) factor *= (cotangent.dot(v) - s.delta) * a.scale;
            UNROLL for (int j = 0; j < 8; ++j) {
                const f32 x = is_query ? k.items[j] : is_value ? cotangent.items[j] : q.items[j];
                sums.items[j] = fmaf(factor, x, sums.items[j]);
            }
            // Where training has diverged, the first pair shows that every NaN is a true one.
            if (!stored.has_more_nans(sums)) return;
        }
    }
    UNROLL for (int j = 0; j < 8; ++j)
        if (is_nan(stored.items[j])) to[WarpRow::column(j)] = narrow<T>(sums.items[j]);
}

template <class T, Mask MASK> INLINE void mend_attention_gradients(Args in) {
    Attention<T, MASK> a(in);
    const Gradients<T> g(in);
    if (*g.alarm != g.RAISED) return;
    const i64 each = a.rows() + 2 * (i64)a.keys, warps = (i64)gridDim.x * blockDim.x / WARP;
    for (i64 number = thread_number() / WARP; number < a.pairs * each; number += warps) {
        const i64 pair = number / each, row = number % each, key = row - a.rows();
        a.batch = pair / a.kv_heads, a.kv_head = pair % a.kv_heads;
        const Mended kind = key < 0 ? Mended::Query : key % 2 == 0 ? Mended::Key : Mended::Value;
        mend_row(a, g, kind, key < 0 ? row : key / 2);
    }
}
