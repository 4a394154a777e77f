// Kernel arguments, vectorized loads and stores, and reductions and scans over a warp or a block.

// A plain cast, since NVRTC 13.0 can loop for ever on `__cvta_global_to_generic`.
template <class T> INLINE T* pointer(u64 address) { return (T*)address; }

INLINE u64 thread_number() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

OUTLINE u64 long_quotient(u64 number, u64 divisor) { return number / divisor; }

// Divides `number` in place, and gives the remainder. `magic` holds a multiplier and a shift that
// stand for the division where both numbers are under 2^31.
template <class I> INLINE I divide(I& number, u64 divisor, u64 magic) {
    const I whole = number;
    if (sizeof(I) == 8 && (whole | divisor) >> 31) number = long_quotient(whole, divisor);
    else number = (__umulhi((u32)whole, (u32)magic) + (u32)whole) >> (u32)(magic >> 32);
    return whole - number * (I)divisor;
}

// A kernel's arguments, read in the order in which they were written.
struct Args {
    const u64* cursor;

    INLINE i64 next() { return *cursor++; }
    template <class T> INLINE T* address() { return pointer<T>(next()); }

    // Takes the fastest coordinate off `number`.
    INLINE i64 coordinate(i64& number) {
        cursor += 2;
        return divide(number, cursor[-2], cursor[-1]);
    }
};

// V neighbouring elements, of which the first `valid` exist. They stay packed in words, so that a
// load is not waited for until an element is used.
template <class T, int V> struct Pack {
    static constexpr int SIZE = sizeof(T), BYTES = V * SIZE, WORDS = (BYTES + 3) / 4;
    u32 words[WORDS] = {};

    INLINE T get(int j) const {
        if constexpr (SIZE == 8) return from_bits<T>(words[2 * j] | (u64)words[2 * j + 1] << 32);
        else return from_bits<T>(words[j * SIZE / 4] >> j * SIZE % 4 * 8);
    }

    // Each element is set at most once.
    INLINE void set(int j, T x) {
        words[j * SIZE / 4] |= (u32)to_bits(x) << j * SIZE % 4 * 8;
        if constexpr (SIZE == 8) words[2 * j + 1] = to_bits(x) >> 32;
    }

    template <class I> INLINE void load(const T* from, int valid, I stride) {
        UNROLL for (int j = 0; j < V; ++j) if (j < valid) set(j, from[j * stride]);
    }

    template <class I> INLINE void store(T* to, int valid, I stride) const {
        UNROLL for (int j = 0; j < V; ++j) if (j < valid) to[j * stride] = get(j);
    }

    static INLINE bool is_aligned(u64 address) { return address % (BYTES < 16 ? BYTES : 16) == 0; }

    static INLINE bool moves_whole(const T* at, int valid) {
        return V > 1 && BYTES >= 4 && valid >= V && is_aligned((u64)at);
    }

    INLINE void load(const T* from, int valid) {
        if (moves_whole(from, valid)) load_vector(from);
        else load(from, valid, 1);
    }

    INLINE void store(T* to, int valid) const {
        if (moves_whole(to, valid)) store_vector(to);
        else store(to, valid, 1);
    }

    // For vectors that are never cut short. Were the paths for odd addresses unrolled, they would be
    // predicated, and so take issue slots at every address.
    INLINE void load_whole(const T* from, bool is_aligned) {
        if (is_aligned) return load_vector(from);
        _Pragma("unroll 1") for (int j = 0; j < V; ++j) shift_in(to_bits(from[j]));
    }

    INLINE void store_whole(T* to, bool is_aligned) const {
        if (is_aligned) return store_vector(to);
        Pack rest = *this;
        _Pragma("unroll 1") for (int j = 0; j < V; ++j) to[j] = rest.get(0), rest.shift_in(0);
    }

    // Drops the first element, and adds one at the end.
    INLINE void shift_in(Bits<T> bits) {
        const auto word = [&](int w) -> u32 { return w < WORDS ? words[w] : (u64)bits >> 32 * (w - WORDS); };
        UNROLL for (int w = 0; w < WORDS; ++w)
            words[w] = SIZE == 8 ? word(w + 2) : __funnelshift_rc(words[w], word(w + 1), 8 * SIZE);
    }

    INLINE void load_vector(const T* from) {
        if constexpr (WORDS == 1) {
            words[0] = *(const u32*)from;
        } else if constexpr (WORDS == 2) {
            const uint2 two = *(const uint2*)from;
            words[0] = two.x, words[1] = two.y;
        } else {
            UNROLL for (int w = 0; w < WORDS; w += 4) {
                const uint4 four = ((const uint4*)from)[w / 4];
                words[w] = four.x, words[w + 1] = four.y;
                words[w + 2] = four.z, words[w + 3] = four.w;
            }
        }
    }

    // With plain assignments the compiler would merge it with the other branch, into narrow stores.
    INLINE void store_vector(T* to) const {
        if constexpr (WORDS == 1) {
            __stwb((u32*)to, words[0]);
        } else if constexpr (WORDS == 2) {
            __stwb((uint2*)to, uint2{words[0], words[1]});
        } else {
            UNROLL for (int w = 0; w < WORDS; w += 4) {
                const uint4 four = {words[w], words[w + 1], words[w + 2], words[w + 3]};
                __stwb((uint4*)to + w / 4, four);
            }
        }
    }
};

constexpr u32 WARP = 32, ALL_LANES = 0xffffffff;

template <class T> INLINE T shuffle(T x, u32 lane, u32 width) {
    return from_bits<T>(__shfl_sync(ALL_LANES, to_bits(x), lane, width));
}

template <class T> INLINE T shuffle_up(T x, u32 distance, u32 width) {
    return from_bits<T>(__shfl_up_sync(ALL_LANES, to_bits(x), distance, width));
}

// Combines groups of `width` lanes. Every lane gets the same bits.
template <class Fold, class T> INLINE T reduce_lanes(T x, u32 width) {
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2)
        if (distance < width)
            x = Fold::apply(x, from_bits<T>(__shfl_xor_sync(ALL_LANES, to_bits(x), distance)));
    return shuffle(x, 0, width);
}

// Combines along the block's x, a power of two. Every thread gets the result.
template <class Fold, class T> INLINE T reduce_x(T x) {
    __shared__ T totals[WARP];
    x = reduce_lanes<Fold>(x, min(blockDim.x, WARP));
    const u32 warps = blockDim.x / WARP;
    if (warps <= 1) return x;
    __syncthreads();
    if (threadIdx.x % WARP == 0) totals[threadIdx.y * warps + threadIdx.x / WARP] = x;
    __syncthreads();
    return reduce_lanes<Fold>(totals[threadIdx.y * warps + (threadIdx.x & (warps - 1))], warps);
}

// One buffer for all the reductions of a kernel.
template <int V> INLINE u64* exchange_buffer() {
    __shared__ u64 buffer[V * THREADS];
    return buffer;
}

// Combines along the block's y, a power of two. Threads whose y is 0 get the results.
template <class Fold, class T, int V> INLINE void reduce_y(T (&x)[V]) {
    T* mine = (T*)exchange_buffer<V>() + threadIdx.y * blockDim.x + threadIdx.x;
    if (blockDim.y > 1) __syncthreads();
    for (u32 half = blockDim.y / 2; half > 0; half /= 2) {
        if (threadIdx.y >= half && threadIdx.y < 2 * half) {
            UNROLL for (int j = 0; j < V; ++j) mine[j * THREADS] = x[j];
        }
        __syncthreads();
        if (threadIdx.y < half) {
            UNROLL for (int j = 0; j < V; ++j)
                x[j] = Fold::apply(x[j], mine[j * THREADS + half * blockDim.x]);
        }
    }
}

// Combines `x` over the threads that come before this one along the block's x, a power of two.
template <class Fold, class T> INLINE T prefix_x(T x) {
    __shared__ T totals[WARP];
    const u32 width = min(blockDim.x, WARP), lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const T earlier = shuffle_up(x, distance, width);
        if (lane >= distance) x = Fold::apply(earlier, x);
    }
    const T in_warp = shuffle_up(x, 1, width);
    T before = Fold::template identity<T>();
    if (warps > 1) {
        T* row = totals + threadIdx.y * warps;
        if (lane == WARP - 1) row[threadIdx.x / WARP] = x;
        __syncthreads();
        for (u32 warp = 0; warp < threadIdx.x / WARP; ++warp)
            before = Fold::apply(before, row[warp]);
    }
    return lane == 0 ? before : Fold::apply(before, in_warp);
}
