// What the GEMM and GEMV kernels for `x @ weights` share: their arguments, the cut of the result into
// tiles, and the epilogue. `lower/matmul/product.rs` writes the arguments.

// The order of summation off the 16-bit tensor cores. A *run* of terms is summed from zero. The runs
// of a *span* are added in order, and then the spans are.
constexpr int RUN = 32, RUNS_IN_SPAN = 32;

// Adds up the runs of one result.
struct OrderedSum {
    f32 span = 0, spans = 0;

    INLINE void add(f32 run) { span += run; }
    // After each step of at most a span, with the count of all runs so far.
    INLINE void end_step(i64 runs) { if (runs % RUNS_IN_SPAN == 0) spans += span, span = 0; }
    INLINE f32 total() const { return spans + span; }
};

// Threadblock rasterization: blocks that run together cover this many rows of tiles, and so share
// their operands in L2.
constexpr u32 RASTER_ROWS = 16;

// The row and the column of a tile.
INLINE uint2 rasterize(u32 tile, u32 row_tiles, u32 column_tiles) {
    if (row_tiles == 1) return {0, tile};
    const u32 band = RASTER_ROWS * column_tiles, top = tile / band * RASTER_ROWS, in_band = tile % band;
    const u32 height = min(row_tiles - top, RASTER_ROWS);
    return {top + in_band % height, in_band / height};
}

// The expert of each item of the batch, as integers of type I. With void, all take the first.
template <class I> struct Routing {
    const I* indices;
    i64 stride, experts;
    i64* fault;

    INLINE Routing(Args& in) {
        if constexpr (!same<I, void>) {
            indices = in.address<I>(), stride = in.next(), experts = in.next();
            fault = in.address<i64>();
            fault += in.next();
        }
    }

    // -1 for an index that is out of range.
    INLINE i64 place(i64 item) const {
        const i64 index = indices[item * stride], place = is_signed<I> && index < 0 ? index + experts : index;
        return (u64)place < (u64)experts ? place : -1;
    }

    // Likewise, and the first such index is reported.
    INLINE i64 expert(i64 item) const {
        if constexpr (same<I, void>) {
            return 0;
        } else {
            const i64 expert = place(item);
            if (expert >= 0) return expert;
            for (i64 earlier = item - 1; earlier >= 0; --earlier)
                if (place(earlier) < 0) return -1;
            *fault = indices[item * stride];
            return -1;
        }
    }
};

// For a grouped GEMM, cuts each stretch of items with one expert into tiles of at most `height`
// items. It writes the count of tiles, the first item of each, and the count of items. One block.
template <class I> INLINE void cut_into_groups(Args in) {
    const Routing<I> routing(in);
    u32* table = in.address<u32>();
    const u32 items = in.next(), height = in.next(), each = (items + blockDim.x - 1) / blockDim.x;
    const u32 first = min(threadIdx.x * each, items), end = min(first + each, items);
    // Calls `visit` for each of the thread's items that starts a tile, given the last one before them
    // that starts a stretch. Returns the last one that starts a stretch.
    const auto walk = [&](u32 stretch, auto visit) {
        i64 last = first > 0 && first < end ? routing.place(first - 1) : -1;
        u32 filled = (first - stretch) % height;
        _Pragma("unroll 4") for (u32 item = first; item < end; ++item) {
            const i64 expert = routing.place(item);
            if (expert != last) stretch = item, filled = 0;
            if (filled == 0) visit(item);
            last = expert, filled = filled + 1 == height ? 0 : filled + 1;
        }
        return stretch;
    };
    const u32 stretch = prefix_x<fold::Max>(walk(0, [](u32) {}));
    u32 count = 0;
    walk(stretch, [&](u32) { ++count; });
    count = prefix_x<fold::Sum>(count);
    walk(stretch, [&](u32 item) { table[++count] = item; });
    if (threadIdx.x == blockDim.x - 1) table[0] = count, table[count + 1] = items;
}

// `Partial` is split-K: it leaves the sum of each part of K in float32, for a later kernel to add.
enum Epilogue { Plain, Addend, Partial };

// One or more *siblings*: products that differ only in their operands and their count of columns.
// The batch has RANK dimensions. If IS_GROUPED, the rows of tiles come from `cut_into_groups`.
template <class W, bool IS_K_MAJOR, class I, bool IS_GROUPED, int RANK, Epilogue EPILOGUE, int SIBLINGS>
struct Product {
    typedef W Weights;
    typedef typename W::Element T;
    typedef typename Choose<EPILOGUE == Partial, f32, T>::type Out;
    // Whether the weights are stored as [n, k], and not as [k, n].
    static constexpr bool K_MAJOR = IS_K_MAJOR, IS_ROUTED = !same<I, void>, ADDS = EPILOGUE == Addend;
    static constexpr int SIBLING_ARGS = W::ARGS + 5 + 5 * ADDS + 5 * RANK;

    Routing<I> routing;
    i64 m, k, part, parts;
    u32 row_tiles, column_tiles;
    const u32* groups;
    Args rest;

    INLINE Product(Args in) : routing(in) {
        m = in.next(), k = in.next(), row_tiles = in.next(), column_tiles = in.next();
        if constexpr (EPILOGUE == Partial) part = in.next(), parts = in.next();
        if constexpr (IS_GROUPED) groups = in.address<u32>(), row_tiles = *groups++;
        rest = in;
    }

    // The work for one tile. `x`, `out` and `c` point at its first element. Its weights start at the
    // column `left`, and `top` counts the rows before it, through the whole batch.
    struct Job {
        Weights weights;
        const T *x, *c;
        Out* out;
        i64 x_stride, out_stride, c_down, c_across, top, left, k;
        int rows, columns;
        f32 alpha, beta;

        INLINE Out finish(f32 sum, int row, int column) const {
            if constexpr (ADDS) {
                const f32 addend = column < columns ? widen(c[row * c_down + column * c_across]) : 0;
                sum = fmaf(alpha, sum, beta * addend);
            }
            return narrow<Out>(sum);
        }

        INLINE void store(f32 sum, int row, int column) const {
            if (row < rows && column < columns) out[row * out_stride + column] = finish(sum, row, column);
        }
    };

    template <int ROWS, int COLUMNS> INLINE Job job(u32 row_tile, u32 column_tile) const {
        Args in = rest;
        u32 item = row_tile;
        const auto next_coordinate = [&]() -> i64 {
            const u64 divisor = in.next();
            return divide(item, divisor, in.next());
        };
        i64 top = ROWS * next_coordinate(), rows = m - top;
        if constexpr (IS_GROUPED) item = groups[row_tile], top = 0, rows = (groups[row_tile + 1] - item) * m;
        UNROLL for (int sibling = 1; sibling < SIBLINGS; ++sibling)
            if (column_tile >= *in.cursor) column_tile -= *in.cursor, in.cursor += SIBLING_ARGS;
        in.next();

        Job job{Weights(in)};
        const i64 n = in.next();
        job.x = in.address<T>(), job.x_stride = in.next(), job.out = in.address<Out>();
        job.left = (i64)column_tile * COLUMNS, job.k = k, job.out_stride = EPILOGUE == Partial ? parts * n : n;
        job.rows = up_to(ROWS, rows), job.columns = up_to(COLUMNS, n - job.left);
        job.x += top * job.x_stride;
        if constexpr (ADDS) {
            job.c = in.address<T>(), job.c_down = in.next(), job.c_across = in.next();
            job.alpha = from_bits<f64>(in.next()), job.beta = from_bits<f64>(in.next());
            job.c += top * job.c_down + job.left * job.c_across;
        }
        if constexpr (EPILOGUE == Partial) {
            const i64 index = item % (u32)parts, first = index * part;
            item /= (u32)parts, job.k = min(part, k - first);
            job.x += first, job.out += index * n;
            job.weights.words.start += K_MAJOR ? first : first * job.weights.words.row_stride;
        }
        job.top = item * m + top, job.out += job.top * job.out_stride + job.left;
        // The result for an index that is out of range is zeros.
        i64 matrix = routing.expert(item);
        if (matrix < 0) matrix = job.k = 0;
        UNROLL for (int d = 0; d < RANK; ++d) {
            const i64 coordinate = next_coordinate();
            job.x += coordinate * in.next(), matrix += coordinate * in.next();
            const i64 c_stride = in.next();
            if constexpr (ADDS) job.c += coordinate * c_stride;
        }
        job.weights.select(matrix);
        return job;
    }

    INLINE Args further_args() const { return {rest.cursor + 2 + SIBLINGS * SIBLING_ARGS}; }
    INLINE u32 tiles() const { return row_tiles * column_tiles; }
    INLINE i64 longest_sum() const { return EPILOGUE == Partial ? part : k; }

    template <int ROWS, int COLUMNS> INLINE Job job(u32 tile) const {
        const uint2 place = rasterize(tile, row_tiles, column_tiles);
        return job<ROWS, COLUMNS>(place.x, place.y);
    }
};
