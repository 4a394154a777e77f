// A weight of 0 does not cancel a value that is not finite, and a tile's product serves all of a
// block's rows. So where only some rows see a key, such numbers are cleared from its value, and are
// added afterwards to the sums of just those rows.

// THREADS threads set to zero what is not finite in a tile, in the rows of which `clears(row)`
// approves. It is asked only about rows that hold such a number.
template <class T, int N, int W, int THREADS, class Tile, class Clears>
INLINE void clear_non_finite(Tile tile, Clears clears) {
    constexpr u32 STEP = 16 / sizeof(T), STEPS = W / STEP, DOWN = THREADS / 8;
    const u32 row = threadIdx.x % THREADS / 8, column = threadIdx.x % 8;
    // Zero times a number is a NaN unless that is finite. A bfloat16 that is not looks so as a float16 too.
    u32 sums[4] = {};
    UNROLL for (u32 r = 0; r < N; r += DOWN) UNROLL for (u32 c = 0; c < STEPS; c += 8) {
        if (r + DOWN > N && r + row >= N || c + 8 > STEPS && c + column >= STEPS) continue;
        const auto four = *(Vector<u32, 4>*)tile.at(r + row, (c + column) * STEP);
        UNROLL for (int w = 0; w < 4; ++w) {
            const u32 word = four.items[w];
            if constexpr (is_half<T>) asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sums[w]) : "r"(word), "r"(0));
            else sums[w] = to_bits(fmaf(from_bits<f32>(word), 0, from_bits<f32>(sums[w])));
        }
    }
    if ((sums[0] | sums[1] | sums[2] | sums[3]) == 0) return;
    _Pragma("unroll 1") for (u32 r = row; r < N; r += DOWN) {
        _Pragma("unroll 1") for (u32 n = 0; n < (STEPS + 7 - column) / 8 * STEP; ++n) {
            T& x = *tile.at(r, (n / STEP * 8 + column) * STEP + n % STEP);
            if (widen(x) * 0 != 0 && clears(r)) x = T{};
        }
    }
}

template <class T, Mask MASK, int ROWS, int LIVE = 2> struct HiddenValues {
    const QueryRows<T, MASK, ROWS, LIVE>& rows;
    const Span pass;
    // The keys that every row sees, if any does.
    const Span common = rows.seen_by_all();

    // A block clears the values from `key` on that `Attention::load` has brought, and passes a barrier
    // if there may be any. Returns whether there were.
    template <int N, int W, int BLOCK, class Tile> INLINE bool clear(Tile tile, int key) const {
        if (max(key, pass.first) >= common.first && min(key + N, pass.end) <= common.end) return false;
        bool found = false;
        clear_non_finite<T, N, W, BLOCK>(tile, [&](int row) {
            found |= !common.holds(key + row);
            return !common.holds(key + row);
        });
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
                    sees[i] = !hides(a.mask_at(rows.query(i), key));
            }
            const T* value = a.v.row(a.batch, a.kv_head, key) + column;
            UNROLL for (int j = 0; j < sums.COLUMNS; ++j) {
                const f32 x = column + sums.column(j) < a.value_dim ? widen(value[sums.column(j)]) : 0;
                UNROLL for (int i = 0; i < LIVE; ++i) if (sees[i] && x - x != 0) sums.at(i, j) += x;
            }
        }
    }
};
