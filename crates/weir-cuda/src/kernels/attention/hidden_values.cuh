// A weight of 0 does not cancel a value that is not finite, and a tile's product serves all of a
// block's rows. So where only some rows see a key, such numbers are cleared from its value, and are
// added afterwards to the sums of just those rows.
#ifndef CLEAN
#define CLEAN 1
#endif

// Sets the sign's bit for each element of a word that is not finite.
template <class T> INLINE u32 non_finite_signs(u32 word) {
    constexpr u32 EXPONENTS = same<T, f32> ? 0x7f800000 : same<T, bf16> ? 0x7f807f80 : 0x7c007c00;
    constexpr u32 SIGNS = same<T, f32> ? 0x80000000 : 0x80008000;
    return (word & EXPONENTS) + (SIGNS - EXPONENTS) & SIGNS;
}

template <class T, Mask MASK, int ROWS, int LIVE = 2> struct HiddenValues {
    const QueryRows<T, MASK, ROWS, LIVE>& rows;
    const Span pass;
    // The keys that every row sees, if any does.
    const Span common = rows.seen_by_all();

    INLINE bool may_be_in(int key, int count) const {
        return CLEAN && (max(key, pass.first) < common.first || min(key + count, pass.end) > common.end);
    }

    // THREADS threads clear a tile of N values from `key` on. Each calls `note` before it clears any.
    template <int N, int W, int THREADS, class Tile, class Note>
    INLINE void clear(Tile tile, int key, Note note) const {
        constexpr u32 STEP = 16 / sizeof(T), STEPS = W / STEP, BITS = 8 * sizeof(T);
        const auto is_common = [&](u32 n) { return common.holds(key + n / STEPS); };
        const auto piece = [&](u32 n) { return (uint4*)tile.at(n / STEPS, n % STEPS * STEP); };
        u32 found = 0;
        _Pragma("unroll 4") for (u32 n = threadIdx.x % THREADS; n < N * STEPS; n += THREADS) {
            const uint4 four = is_common(n) ? uint4{} : *piece(n);
            const u32 words[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (const u32 word : words) found |= non_finite_signs<T>(word);
        }
        if (found == 0) return;
        note();
        _Pragma("unroll 1") for (u32 n = threadIdx.x % THREADS; n < N * STEPS; n += THREADS) {
            if (is_common(n)) continue;
            u32* words = (u32*)piece(n);
            UNROLL for (int w = 0; w < 4; ++w)
                words[w] &= ~((non_finite_signs<T>(words[w]) >> BITS - 1) * (~0u >> 32 - BITS));
        }
    }

    // The same by a whole block, which then passes a barrier. Returns whether it cleared any.
    template <int N, int W, int BLOCK, class Tile> INLINE bool clear(Tile tile, int key) const {
        if (!may_be_in(key, N)) return false;
        bool found = false;
        clear<N, W, BLOCK>(tile, key, [&] { found = true; });
        return __syncthreads_or(found);
    }

    // Adds what may have been cleared of the keys from `first`, to sums of the columns from `column`.
    // It does no harm to add a number that was not cleared, since the sum is then not finite already.
    template <int C> INLINE void restore(Fragment<C>& sums, int first, int column) const {
        const Attention<T, MASK>& a = rows.a;
        _Pragma("unroll 1") for (int key = max(first, pass.first); key < pass.end; ++key) {
            if (common.holds(key)) continue;
            bool sees[LIVE];
            UNROLL for (int i = 0; i < LIVE; ++i) {
                sees[i] = rows.spans[i].holds(key);
                if (MASK != Mask::None && sees[i])
                    sees[i] = !hides(a.row_of(a.mask, rows.query(i))[key * a.mask.last_stride]);
            }
            const T* value = a.v.row(a.batch, a.kv_head, key) + column;
            UNROLL for (int j = 0; j < sums.COLUMNS; ++j) {
                const f32 x = column + sums.column(j) < a.value_dim ? widen(value[sums.column(j)]) : 0;
                UNROLL for (int i = 0; i < LIVE; ++i) if (sees[i] && x - x != 0) sums.at(i, j) += x;
            }
        }
    }
};
