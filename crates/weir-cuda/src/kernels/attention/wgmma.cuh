// FlashAttention's GEMMs on Hopper's `wgmma`. A warpgroup makes 64 rows of a result. The calls only
// start a product, and give the bits of those in `tiles.cuh`.

// ROWS rows of W elements, in panels of 64 columns with the 128-byte swizzle: the index of each 16
// bytes is XORed with that of its row. TMA writes a panel in this form.
template <class T, int ROWS, int W> struct SwizzledTile {
    static constexpr int PANEL = ROWS * 64, BYTES = ROWS * W * sizeof(T);
    T* start;

    INLINE T* at(u32 row, u32 column) const {
        return start + column / 64 * PANEL + row * 64 + (column % 64 ^ row % 8 * 8);
    }

    // The matrix descriptor for an element whose row is a multiple of 8.
    INLINE u64 descriptor(u32 row, u32 column) const {
        // In units of 16 bytes: its address, and the steps to the next panel and to 8 rows below.
        const u32 offset = (column / 64 * PANEL + row * 64 + column % 64) / 8;
        const u32 low = shared_address(start) / 16 + offset + (PANEL / 8 << 16), swizzled = 1 << 30;
        u64 bits;
        asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(low), "r"(64 | swizzled));
        return bits;
    }
};

#define WGMMA_OF(type, before_32, before_64, use, after_32, after_64, ...) \
    if constexpr (WIDTH == 64) \
        asm volatile("{ .reg .pred adds; " before_32 \
                     "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type \
                     " {" SUMS_32 "}, " after_32 "; }" \
                     : SIXTEEN_SUMS(use, c), SIXTEEN_SUMS(use, c + 4) : __VA_ARGS__); \
    else \
        asm volatile("{ .reg .pred adds; " before_64 \
                     "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type \
                     " {" SUMS_64 "}, " after_64 "; }" \
                     : SIXTEEN_SUMS(use, c), SIXTEEN_SUMS(use, c + 4), SIXTEEN_SUMS(use, c + 8), \
                       SIXTEEN_SUMS(use, c + 12) : __VA_ARGS__)
#define WGMMA_OF_HALVES(...) \
    if constexpr (same<T, f16>) { WGMMA_OF("f16", __VA_ARGS__); } \
    else { WGMMA_OF("bf16", __VA_ARGS__); }

// The product of 64 by 16 and the transpose of WIDTH by 16, both in tiles.
template <class T, int WIDTH> INLINE void wgmma_nt(f32 (*c)[4], u64 a, u64 b, bool adds) {
    if (adds) {
        WGMMA_OF_HALVES("", "", "+f", "%32, %33, 1, 1, 1, 0, 0", "%64, %65, 1, 1, 1, 0, 0", "l"(a), "l"(b))
    } else {
        WGMMA_OF_HALVES("", "", "=f", "%32, %33, 0, 1, 1, 0, 0", "%64, %65, 0, 1, 1, 0, 0", "l"(a), "l"(b))
    }
}

// Likewise with the left operand in registers.
template <class T, int WIDTH> INLINE void wgmma_nt(f32 (*c)[4], const u32 (&a)[4], u64 b, bool adds) {
    if (adds) {
        WGMMA_OF_HALVES("", "", "+f", "{%32, %33, %34, %35}, %36, 1, 1, 1, 0",
                        "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", FOUR_PAIRS(a), "l"(b))
    } else {
        WGMMA_OF_HALVES("", "", "=f", "{%32, %33, %34, %35}, %36, 0, 1, 1, 0",
                        "{%64, %65, %66, %67}, %68, 0, 1, 1, 0", FOUR_PAIRS(a), "l"(b))
    }
}

// The product of 64 by 16 in registers and 16 by WIDTH in a tile.
template <class T, int WIDTH> INLINE void wgmma_nn(f32 (*c)[4], const u32 (&a)[4], u64 b, u32 adds) {
    WGMMA_OF_HALVES("setp.ne.u32 adds, %37, 0;", "setp.ne.u32 adds, %69, 0;", "+f",
                    "{%32, %33, %34, %35}, %36, adds, 1, 1, 1", "{%64, %65, %66, %67}, %68, adds, 1, 1, 1",
                    FOUR_PAIRS(a), "l"(b), "r"(adds))
}

// Ends a batch of products.
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for a warp's products, but for its LATEST batches. These sums may then be used.
template <int LATEST, class... All> INLINE void wait_for_products(All&... sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(LATEST) : "memory");
    (sums.pin(), ...);
}

// A warpgroup's 64 rows of a tile, as the left operand of many products. In registers they spare
// shared memory's bandwidth, which the right operands nearly use up.
template <class T, int ROWS, int W, bool IN_REGISTERS> struct LeftRows {
    SwizzledTile<T, ROWS, W> tile;

    INLINE LeftRows(SwizzledTile<T, ROWS, W> all) : tile{all.start + warp() / 4 * 64 * 64} {}
    INLINE u64 from_column(int k) const { return tile.descriptor(0, k); }
};

template <class T, int ROWS, int W> struct LeftRows<T, ROWS, W, true> {
    u32 pairs[W / 16][4];

    INLINE LeftRows(SwizzledTile<T, ROWS, W> all) {
        const u32 row = 16 * warp() + lane() % 16;
        UNROLL for (int k = 0; k < W; k += 16)
            ldmatrix<false>(pairs[k / 16], all.at(row, k + lane() / 16 * 8));
    }
    INLINE const auto& from_column(int k) const { return pairs[k / 16]; }
};

// `sums = a @ b.T`, as one batch.
template <int N, class Left, class T, int W>
INLINE void start_gemm_nt(Fragment<N>& sums, const Left& a, SwizzledTile<T, N, W> b) {
    wgmma_fence();
    UNROLL for (int k = 0; k < W; k += 16)
        wgmma_nt<T, N>(sums.parts, a.from_column(k), b.descriptor(0, k), k > 0);
    commit_products();
}

// `sums += weights @ b`, or `=` unless it `adds`. The caller ends the batch.
template <int W, int N, class T>
INLINE void start_gemm_nn(Fragment<W>& sums, const Weights<T, N>& weights, SwizzledTile<T, N, W> b,
                          bool adds = true) {
    constexpr int WIDTH = W % 128 == 0 ? 128 : 64;
    wgmma_fence();
    UNROLL for (int k = 0; k < N; k += 16) UNROLL for (int n = 0; n < W; n += WIDTH)
        wgmma_nn<T, WIDTH>(sums.parts + n / 8, weights.pairs[k / 16], b.descriptor(k, n), adds || k > 0);
}
