// Depthwise convolution with a small filter, as a sliding window in registers.
//
// A thread has V channels of a *tile*: a few columns of one image, and a band of rows. It walks down the
// band in *steps*, loads each row of the source once, and adds it to all the sums that it has a part in.
// A signal is an image of one column. With dilation, a tile's places lie that far apart.
//
// Places outside an array are read as zeros. But a sum has no terms there, which shows if the other
// factor is not finite. Plain loops do those sums, and those of unaligned arrays, in the same order.

// One axis of a filter. If UP, the source is the output's gradient, and the result is the input's.
template <int TAPS_, int STRIDE, bool UP = false> struct Filter {
    // A step takes IN places of the source, and finishes OUT of the result. A sum lasts SPAN steps.
    static constexpr int TAPS = TAPS_, IN = UP ? 1 : STRIDE, OUT = UP ? STRIDE : 1;
    static constexpr int SPAN = (TAPS + STRIDE - 1) / STRIDE;

    // The places of the source that this many steps' results need.
    static constexpr int sources(int steps) { return UP ? steps + SPAN - 1 : (steps - 1) * IN + TAPS; }

    // The tap that links two places of a tile, if the filter `has` it.
    static constexpr int tap(int source, int result) {
        return UP ? result - (source - (SPAN - 1)) * STRIDE : source - result * STRIDE;
    }
    static constexpr bool has(int tap) { return tap >= 0 && tap < TAPS; }
};

// One axis of a tile in one array.
struct Line {
    int first, dilation, length;

    INLINE int place(int i) const { return first + i * dilation; }
    INLINE bool holds(int i) const { return (u32)place(i) < (u32)length; }
};

// A tile in one array. `start` is its first place, which may lie outside.
template <class T, int V> struct Window {
    T* start;
    Line down, across;
    int row_step, column_step;

    INLINE Window(T* array, i64 image, Line down, Line across, int channels)
        : down(down), across(across), row_step(down.dilation * across.length * channels),
          column_step(across.dilation * channels) {
        start = array + ((image * down.length + down.first) * across.length + across.first) * channels;
    }

    INLINE bool is_aligned() const { return (u64)start % (V * sizeof(T)) == 0; }
    INLINE bool holds(int y, int x) const { return down.holds(y) && across.holds(x); }
    INLINE T* at(int y, int x) const { return start + y * row_step + x * column_step; }

    // Of the first `count` steps of IN rows: the first that has a row inside, and one past the last.
    template <int IN> INLINE int2 steps_inside(int count) const {
        int first = 0;
        ROLLED while (first < count && down.place(first * IN + IN - 1) < 0) ++first;
        ROLLED while (count > first && down.place((count - 1) * IN) >= down.length) --count;
        return {first, count};
    }
};

// Reads or writes N columns of a window, row after row, up to the row `end`.
template <class T, int V, int N> struct Cursor {
    static constexpr int BYTES = V * sizeof(T);
    typedef typename Choose<BYTES == 16, uint4, uint2>::type Wide;
    // The words of a column that lies outside stay zero. Those of a row that does are ANDed with zero.
    struct Row { u32 words[N][(BYTES + 3) / 4] = {}, keep = 0; };
    T* at;
    int row_step, column_step, place, dilation;
    u32 length, columns = 0;

    INLINE Cursor(const Window<T, V>& of, int row, int end)
        : at(of.at(row, 0)), row_step(of.row_step), column_step(of.column_step), place(of.down.place(row)),
          dilation(of.down.dilation), length(max(min(of.down.length, of.down.place(end)), 0)) {
        UNROLL for (int x = 0; x < N; ++x) columns |= of.across.holds(x) << x;
    }

    // In this form an address is one instruction.
    INLINE char* column(int x) const {
        i64 offset = 0;
        if (x > 0) asm volatile("mul.wide.s32 %0, %1, %2;" : "=l"(offset) : "r"(column_step), "r"(x * (int)sizeof(T)));
        return (char*)at + offset;
    }

    INLINE void advance() {
        at += row_step, place += dilation;
        // Else the compiler would hold an address and a flag for each column.
        asm("" : "+l"(at), "+r"(columns));
    }

    INLINE void load(Row& to) {
        to.keep = (u32)place < length ? ~0u : 0;
        const u32 mask = columns & to.keep;
        UNROLL for (int x = 0; x < N; ++x) {
            if (!(mask >> x & 1)) continue;
            if constexpr (BYTES == 2) to.words[x][0] = __ldca((const u16*)column(x));
            else if constexpr (BYTES == 4) to.words[x][0] = __ldca((const u32*)column(x));
            else *(Wide*)to.words[x] = __ldca((const Wide*)column(x));
        }
        advance();
    }

    static INLINE void unpack(f32 (&to)[N][V], const Row& from) {
        u32 low = from.keep ? 0x1044 : 0x4444, keep = from.keep;
        asm("" : "+r"(low), "+r"(keep));
        UNROLL for (int x = 0; x < N; ++x) UNROLL for (int v = 0; v < V; ++v) {
            const u32 word = from.words[x][v * sizeof(T) / 4];
            if constexpr (!same<T, bf16>) to[x][v] = widen(from_bits<T>((word & keep) >> v * sizeof(T) % 4 * 8));
            else if (v % 2) to[x][v] = from_bits<f32>(word & keep & 0xffff0000);
            else asm("prmt.b32 %0, %1, 0, %2;" : "=f"(to[x][v]) : "r"(word), "r"(low));
        }
    }

    INLINE void store(const f32 (&sums)[N][V], bool is_done) {
        const u32 mask = is_done && (u32)place < length ? columns : 0;
        UNROLL for (int x = 0; x < N; ++x) {
            // Terms of zero can change only the sign of a zero. Adding zero drops that sign.
            f32 done[V + 1] = {};
            UNROLL for (int v = 0; v < V; ++v) done[v] = sums[x][v] + 0.0f;
            alignas(BYTES < 4 ? 4 : BYTES) u32 words[(BYTES + 3) / 4];
            UNROLL for (int w = 0; 4 * w < BYTES; ++w) {
                if constexpr (is_half<T>) words[w] = narrow_pair<T>(done + 2 * w);
                else words[w] = to_bits(done[w]);
            }
            if (!(mask >> x & 1)) continue;
            if constexpr (BYTES == 2) __stwb((u16*)column(x), words[0]);
            else if constexpr (BYTES == 4) __stwb((u32*)column(x), words[0]);
            else __stwb((Wide*)column(x), *(Wide*)words);
        }
        advance();
    }
};

// A thread's tile in the source, and in the result or, for the weights' gradient, the output's gradient.
// A block has `1 << lane_bits` threads along the channels, and the rest along the tiles.
template <class T, int V, class Down, class Across, int W> struct Tiling {
    Line sources[2], results[2];
    i64 image, tile_block;
    int channels, lane_bits, first_channel, channel, steps;
    bool exists;

    INLINE Tiling(Args& in) : tile_block(blockIdx.x), channels(in.next()), lane_bits(in.next()) {
        first_channel = (in.coordinate(tile_block) << lane_bits) * V;
        channel = first_channel + lane() * V;
        image = (tile_block * THREADS + threadIdx.x) >> lane_bits;
        steps = in.next();
        take<Across>(in, 1, W), take<Down>(in, 0, steps);
        exists = (image < in.next()) & (channel < channels);
    }

    INLINE int lane() const { return threadIdx.x & (1 << lane_bits) - 1; }

    template <class F> INLINE void take(Args& in, int axis, int steps) {
        const int dilation = *in.cursor, phase = in.coordinate(image);
        const int step = phase + dilation * steps * (int)in.coordinate(image);
        sources[axis] = {step * F::IN + (int)in.next(), dilation, (int)in.next()};
        results[axis] = {step * F::OUT + (int)in.next(), dilation, (int)in.next()};
    }

    INLINE Window<T, V> window(Args& in, const Line (&lines)[2]) const {
        return {in.address<T>() + channel, image, lines[0], lines[1], channels};
    }
};

// Calls `visit(y, x, row, column, tap)` for each product of a step: its place among the step's rows of the
// source, and among the rows of the result that those reach. A tap's products come together, so that
// its register is reused.
template <class Down, class Across, int W, class Visit> INLINE void each_product(Visit visit) {
    UNROLL for (int y = 0; y < Down::IN; ++y) UNROLL for (int row = 0; row < Down::SPAN * Down::OUT; ++row) {
        UNROLL for (int k = 0; k < Across::sources(1); ++k)
        UNROLL for (int column = 0; column < W * Across::OUT; ++column) {
            const int x = column / Across::OUT * Across::IN + k;
            const int i = Down::tap((Down::SPAN - 1) * Down::IN + y, row), j = Across::tap(x, column);
            if (Down::has(i) && Across::has(j)) visit(y, x, row, column, i * Across::TAPS + j);
        }
    }
}

// Moves rows up by BY, and zeros in after them.
template <int BY, int ROWS, int N, int V> INLINE void scroll(f32 (&rows)[ROWS][N][V]) {
    UNROLL for (int y = 0; y < ROWS; ++y) UNROLL for (int x = 0; x < N; ++x)
        UNROLL for (int v = 0; v < V; ++v) rows[y][x][v] = y + BY < ROWS ? rows[(y + BY) % ROWS][x][v] : 0;
}

// An output, or an input's gradient. Rows are loaded AHEAD steps before they are used.
template <class T, int V, class Down, class Across, int W, int AHEAD>
INLINE void depthwise_convolution(Args in, u64 flags) {
    constexpr int TAPS = Down::TAPS * Across::TAPS, N = Across::sources(W), M = W * Across::OUT;
    constexpr int PITCH = WARP * V + 1, LAG = Down::SPAN - 1;
    typedef Cursor<T, V, N> Reader;
    __shared__ f32 staged[TAPS * PITCH];
    const Tiling<T, V, Down, Across, W> tile(in);
    const Window<T, V> source = tile.window(in, tile.sources), result = tile.window(in, tile.results);
    const T* stored = in.address<T>() + tile.first_channel * TAPS;
    const bool is_flipped = in.next();
    const DependentLaunch launch(flags);

    const int end = tile.steps + LAG;
    const int2 inside = source.template steps_inside<Down::IN>(end);
    int step = min(inside.x, LAG);
    Reader reader(source, step * Down::IN, end * Down::IN);
    if (!tile.exists || !source.is_aligned()) reader.columns = 0;
    typename Reader::Row loaded[AHEAD][Down::IN];
    UNROLL for (int n = 0; n < AHEAD * Down::IN; ++n) reader.load(loaded[n / Down::IN][n % Down::IN]);

    // The weights are stored with their taps last, so the block transposes them.
    const u32 count = min(V << tile.lane_bits, tile.channels - tile.first_channel) * TAPS;
    UNROLL for (u32 first = 0; first < WARP * V * TAPS; first += THREADS) {
        const u32 n = first + threadIdx.x, tap = is_flipped ? TAPS - 1 - n % TAPS : n % TAPS;
        const T weight = n < count ? stored[n] : T{};
        if (n < WARP * V * TAPS) staged[tap * PITCH + n / TAPS] = widen(weight);
    }
    __syncthreads();
    if (!tile.exists) return;
    const f32* mine = staged + tile.lane() * V;
    f32 weights[TAPS][V], zero = 0;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) UNROLL for (int v = 0; v < V; ++v)
        weights[tap][v] = mine[tap * PITCH + v], zero = fma(weights[tap][v], 0.0f, zero);

    if (zero != 0 || !source.is_aligned() || !result.is_aligned()) {
        ROLLED for (int n = 0; n < tile.steps * Down::OUT * M * V; ++n) {
            const int v = n % V, column = n / V % M, row = n / V / M;
            if (!result.holds(row, column)) continue;
            const int top = row / Down::OUT * Down::IN, left = column / Across::OUT * Across::IN;
            f32 sum = 0;
            ROLLED for (int y = top; y < top + Down::sources(1); ++y) {
                ROLLED for (int x = left; x < left + Across::sources(1); ++x) {
                    const int i = Down::tap(y, row), j = Across::tap(x, column);
                    if (!Down::has(i) || !Across::has(j) || !source.holds(y, x)) continue;
                    sum = fma(widen(source.at(y, x)[v]), mine[(i * Across::TAPS + j) * PITCH + v], sum);
                }
            }
            result.at(row, column)[v] = narrow<T>(sum + 0.0f);
        }
        return;
    }

    Cursor<T, V, M> writer(result, (step - LAG) * Down::OUT, tile.steps * Down::OUT);
    f32 sums[Down::SPAN * Down::OUT][M][V] = {};
    const auto finish_step = [&] {
        UNROLL for (int row = 0; row < Down::OUT; ++row) writer.store(sums[row], step >= LAG);
        scroll<Down::OUT>(sums), ++step;
    };
    ROLLED while (step < inside.y) {
        UNROLL for (int slot = 0; slot < AHEAD; ++slot) {
            f32 values[Down::IN][N][V];
            UNROLL for (int y = 0; y < Down::IN; ++y)
                Reader::unpack(values[y], loaded[slot][y]), reader.load(loaded[slot][y]);
            each_product<Down, Across, W>([&](int y, int x, int row, int column, int tap) {
                UNROLL for (int v = 0; v < V; ++v)
                    sums[row][column][v] = fma(values[y][x][v], weights[tap][v], sums[row][column][v]);
            });
            finish_step();
        }
    }
    ROLLED while (step < end) finish_step();
}

// A thread's sums for the weights' gradient. It finds its tile again, which spares its caller the registers.
template <class T, int V, class Down, class Across, int W> OUTLINE void plain_weight_sums(Args in, f32* mine) {
    const Tiling<T, V, Down, Across, W> tile(in);
    const Window<T, V> source = tile.window(in, tile.sources), outputs = tile.window(in, tile.results);
    ROLLED for (int n = 0; n < Down::TAPS * Across::TAPS * V; ++n) {
        const int v = n % V, tap = n / V;
        f32 sum = 0;
        ROLLED for (int place = 0; place < tile.steps * W && sum == sum; ++place) {
            const int row = place / W, y = row * Down::IN + tap / Across::TAPS;
            const int column = place % W, x = column * Across::IN + tap % Across::TAPS;
            if (source.holds(y, x) && outputs.holds(row, column))
                sum = fma(widen(source.at(y, x)[v]), widen(outputs.at(row, column)[v]), sum);
        }
        mine[tap * THREADS * V + v] = sum;
    }
}

// The weights' gradient: each block's sums over its tiles, as [block][tap][channel].
template <class T, int V, class Down, class Across, int W, int AHEAD>
INLINE void depthwise_weight_gradient(Args in, u64 flags) {
    constexpr int TAPS = Down::TAPS * Across::TAPS, N = Across::sources(W), LAG = Down::SPAN - 1;
    f32* staged = (f32*)dynamic_shared;
    const Args all_arguments = in;
    const Tiling<T, V, Down, Across, W> tile(in);
    const Window<T, V> source = tile.window(in, tile.sources), outputs = tile.window(in, tile.results);
    f32* out = in.address<f32>() + tile.tile_block * TAPS * tile.channels + tile.first_channel;
    const DependentLaunch launch(flags);

    const bool is_aligned = source.is_aligned() && outputs.is_aligned();
    f32 sums[TAPS][V] = {};
    if (tile.exists && is_aligned) {
        const int2 inside = source.template steps_inside<Down::IN>(tile.steps + LAG);
        Cursor<T, V, N> reader(source, inside.x * Down::IN, inside.y * Down::IN);
        Cursor<T, V, W> other(outputs, inside.x - LAG, tile.steps);
        // The rows of the output's gradient that the current step meets.
        f32 factors[Down::SPAN][W][V] = {};
        typename Cursor<T, V, W>::Row above[Down::SPAN], below[AHEAD];
        UNROLL for (int row = 1; row <= LAG; ++row) {
            if (inside.x + row > LAG) other.load(above[row]);
            else other.advance();
        }
        typename Cursor<T, V, N>::Row loaded[AHEAD][Down::IN];
        UNROLL for (int slot = 0; slot < AHEAD; ++slot) {
            UNROLL for (int y = 0; y < Down::IN; ++y) reader.load(loaded[slot][y]);
            other.load(below[slot]);
        }
        UNROLL for (int row = 1; row <= LAG; ++row) other.unpack(factors[row], above[row]);
        ROLLED for (int step = inside.x; step < inside.y; step += AHEAD) {
            UNROLL for (int slot = 0; slot < AHEAD; ++slot) {
                f32 values[Down::IN][N][V];
                UNROLL for (int y = 0; y < Down::IN; ++y)
                    reader.unpack(values[y], loaded[slot][y]), reader.load(loaded[slot][y]);
                scroll<1>(factors);
                other.unpack(factors[LAG], below[slot]), other.load(below[slot]);
                each_product<Down, Across, W>([&](int y, int x, int row, int column, int tap) {
                    UNROLL for (int v = 0; v < V; ++v)
                        sums[tap][v] = fma(values[y][x][v], factors[row][column][v], sums[tap][v]);
                });
            }
        }
    }

    f32 *mine = staged + threadIdx.x * V, all = 0;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) UNROLL for (int v = 0; v < V; ++v)
        mine[tap * THREADS * V + v] = sums[tap][v], all += sums[tap][v];
    if (tile.exists && (all != all || !is_aligned))
        plain_weight_sums<T, V, Down, Across, W>(all_arguments, mine);
    __syncthreads();
    const int width = V << tile.lane_bits;
    for (int n = threadIdx.x; n < TAPS * width; n += THREADS) {
        const int tap = n / V >> tile.lane_bits, channel = n & width - 1;
        f32 total = 0;
        for (int at = channel; at < THREADS * V; at += width) total += staged[tap * THREADS * V + at];
        if (tile.first_channel + channel < tile.channels) out[tap * tile.channels + channel] = total;
    }
}
