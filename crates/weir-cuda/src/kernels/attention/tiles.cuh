// FlashAttention's two GEMMs, `q @ k.T` and `weights @ v`, on tiles in shared memory. A sum's order
// follows from the length that it runs over, and not from how many rows or columns are made at once.

// D and E are head_dim and value_dim, rounded up to 16.
template <class T, int D, int E, int WARPS> struct Tiling {
    static constexpr int BLOCK = WARP * WARPS, ROWS = 16 * WARPS;
    typedef Tile<T, D, false> Keys;
    typedef Tile<T, E, false> Values;
};

// `sums = a @ b.T`, for the warp's rows of `a`, from `first`, and N rows of `b`.
template <int N, class T, int W>
INLINE void gemm_nt(Fragment<N>& sums, Tile<T, W, false> a, int first, Tile<T, W, false> b) {
    sums = {};
    if constexpr (on_tensor_cores<T>) {
        const T* a_row = a.at(first + lane() % 16, lane() / 16 * 8);
        const T* b_row = b.at(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 8);
        UNROLL for (int k = 0; k < W; k += 16) {
            u32 left[4], right[4];
            ldmatrix<false>(left, a_row + k);
            UNROLL for (int n = 0; n < N; n += 16) {
                ldmatrix<false>(right, b_row + n * b.PITCH + k);
                mma_sync<T>(sums.parts + n / 8, left, right);
            }
        }
    } else {
        _Pragma("unroll 2") for (int k = 0; k < W; k += 4) {
            sums.each([&](f32& sum, int i, int j) {
                const auto left = *(Vector<T, 4>*)a.at(first + sums.row(i), k);
                const auto right = *(Vector<T, 4>*)b.at(sums.column(j), k);
                UNROLL for (int n = 0; n < 4; ++n)
                    sum = fmaf(widen(left.items[n]), widen(right.items[n]), sum);
            });
        }
    }
}

// A fragment as the left operand of a product. Tensor cores take it rounded to T.
template <class T, int N, bool ROUNDED = on_tensor_cores<T>> struct Weights : Fragment<N> {
    INLINE Weights(const Fragment<N>& exact) : Fragment<N>(exact) {}
};

template <class T, int N> struct Weights<T, N, true> {
    u32 pairs[N / 16][4];

    Weights() = default;
    INLINE Weights(const Fragment<N>& exact) {
        UNROLL for (int n = 0; n < N / 4; ++n)
            pairs[n / 4][n % 4] = narrow_pair<T>(exact.parts[n / 2] + n % 2 * 2);
    }
};

// `sums += weights @ b`, for the first C columns of `b`.
template <int C, int N, class T, int W>
INLINE void gemm_nn_accumulate(Fragment<C>& sums, Weights<T, N> weights, Tile<T, W, false> b) {
    if constexpr (on_tensor_cores<T>) {
        UNROLL for (int k = 0; k < N; k += 16) UNROLL for (int n = 0; n < C; n += 16) {
            u32 right[4];
            ldmatrix<true>(right, b.at(lane() % 16, lane() / 16 * 8) + k * b.PITCH + n);
            mma_sync<T>(sums.parts + n / 8, weights.pairs[k / 16], right);
        }
    } else {
        _Pragma("unroll 1") for (int owner = 0; owner < 4; ++owner) {
            UNROLL for (int k = 0; k < weights.COLUMNS; ++k) {
                const T* b_row = b.at(k / 2 * 8 + k % 2 + owner * 2, 0);
                const f32 left[2] = {shuffle(weights.at(0, k), owner, 4),
                                     shuffle(weights.at(1, k), owner, 4)};
                sums.each([&](f32& sum, int i, int j) {
                    const auto right = *(Vector<T, 2>*)(b_row + sums.column(j & -2));
                    sum = fmaf(left[i], widen(right.items[j % 2]), sum);
                });
            }
        }
    }
}

// BLOCK threads start to fill a tile from whole, aligned rows. Rows outside `first..end` are zeros.
template <int ROWS, int BLOCK, class T, int W>
INLINE void load_row_range(Tile<T, W, false> tile, const T* from, i64 stride, int first, int end) {
    // Eight threads take 128 bytes of a row.
    constexpr int ACROSS = 8 * Tile<T, W, false>::STEP, DOWN = BLOCK / 8;
    const int row = threadIdx.x % BLOCK / 8, column = threadIdx.x % 8 * tile.STEP;
    T* to = tile.at(row, column);
    from += row * stride + column;
    UNROLL for (int r = 0; r < ROWS; r += DOWN, from += DOWN * stride) {
        if (r + DOWN > ROWS && r + row >= ROWS) break;
        const bool exists = (u32)(r + row - first) < (u32)(end - first);
        UNROLL for (int c = 0; c < W; c += ACROSS)
            if (c + ACROSS <= W || c + column < W)
                cp_async(to + r * tile.PITCH + c, from + c, exists);
    }
}

// Starts to copy 16 bytes to a tile: `valid` elements, and zeros after them.
template <class T> INLINE void copy_step(T* to, const T* from, int valid, bool is_aligned) {
    if (is_aligned) cp_async(to, from, valid > 0);
    else _Pragma("unroll 1") for (int j = 0; j < 16 / (int)sizeof(T); ++j) to[j] = j < valid ? from[j] : T{};
}

// `start` and `bytes` are multiples of 16. Before Hopper it does nothing.
INLINE void prefetch_l2(const void* start, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(start), "r"(bytes));
#endif
}

// Ends a batch of a thread's copies.
INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for the whole block's copies, but for its LATEST batches.
template <int LATEST> INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(LATEST) : "memory");
#endif
    __syncthreads();
}

// `Fragment::store`, if the row `exists`. The whole warp calls it, since the four lanes that share a
// row of 16-bit floats first transpose their pairs, so that each can store 16 bytes at once.
template <int N, class T>
INLINE void store_row(Fragment<N>& sums, int i, bool exists, T* to, int width, f32 factor) {
    if constexpr (is_half<T> && N % 32 == 0) {
        if (width == N && __all_sync(ALL_LANES, (u64)to % 16 == 0)) {
            UNROLL for (int first = 0; first < N / 8; first += 4) {
                u32 pairs[4];
                UNROLL for (int n = 0; n < 4; ++n) {
                    const f32* two = sums.parts[first + n] + 2 * i;
                    const f32 scaled[2] = {two[0] * factor, two[1] * factor};
                    pairs[n] = narrow_pair<T>(scaled);
                }
                UNROLL for (int bit = 1; bit < 4; bit *= 2) UNROLL for (int n = 0; n < 4; ++n) {
                    if (n & bit) continue;
                    const bool is_high = lane() & bit;
                    const u32 got = __shfl_xor_sync(ALL_LANES, is_high ? pairs[n] : pairs[n + bit], bit);
                    pairs[n] = is_high ? got : pairs[n], pairs[n + bit] = is_high ? pairs[n + bit] : got;
                }
                const uint4 four = {pairs[0], pairs[1], pairs[2], pairs[3]};
                if (exists) __stwb((uint4*)to + first + lane() % 4, four);
            }
            return;
        }
    }
    if (exists) sums.store(i, to, width, factor);
}
