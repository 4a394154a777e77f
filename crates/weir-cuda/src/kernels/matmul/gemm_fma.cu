// GEMV with sliced-K, and a register-tiled SIMT GEMM, on the float32 FMA units. The weights are dense
// or quantized. A *run* is a chain of RUN FMAs along K, and runs are added as `OrderedSum` does
// (`product.cuh`), so both kernels give the same bits.

// For few rows, or small weights. A team of WIDTH threads takes ROWS x COLUMNS of the result. Each
// thread sums a run of its own for all of those (sliced-K), and then adds up the runs for some.
template <class P, int ROWS, int COLUMNS, int WIDTH> INLINE void gemv_fma(Args in) {
    typedef typename P::Weights W;
    constexpr int TEAMS = THREADS / WIDTH, RESULTS = ROWS * COLUMNS, OWN = (RESULTS + WIDTH - 1) / WIDTH;
    // How many steps of K are loaded at once.
    constexpr int N = P::K_MAJOR ? W::LONGEST_RUN : 8;
    // Neighbouring threads load neighbouring weights.
    const u32 team = P::K_MAJOR ? threadIdx.x / WIDTH : threadIdx.x % TEAMS;
    const u32 member = P::K_MAJOR ? threadIdx.x % WIDTH : threadIdx.x / TEAMS;
    const P product(in);
    const u32 number = blockIdx.x * TEAMS + team, tile = min(number, product.tiles() - 1);
    const auto job = product.template job<ROWS, COLUMNS>(tile / product.column_tiles, tile % product.column_tiles);

    OrderedSum sums[OWN];
    // The teams of a block may have different parts of K, but must meet at its barriers.
    for (i64 done = 0; done * RUN < product.longest_sum(); done += WIDTH) {
        f32 run[RESULTS] = {};
        _Pragma("unroll 2") for (int step = 0; step < RUN; step += N) {
            const i64 first = (done + member) * RUN + step;
            const int valid = up_to(N, job.k - first);
            if (valid == 0) break;
            typename W::template Run<P::K_MAJOR ? N : COLUMNS> loaded[P::K_MAJOR ? COLUMNS : N];
            if constexpr (P::K_MAJOR) {
                UNROLL for (int c = 0; c < COLUMNS; ++c)
                    loaded[c] = job.weights.template load<N>(job.left + min(c, job.columns - 1), first, valid);
            } else {
                UNROLL for (int j = 0; j < N; ++j)
                    loaded[j] = job.weights.template load<COLUMNS>(first + j, job.left, j < valid ? job.columns : 0);
            }
            UNROLL for (int eight = 0; eight < N; eight += 8) {
                Pack<typename P::T, 8> x[ROWS];
                UNROLL for (int r = 0; r < ROWS; ++r)
                    x[r].load(job.x + min(r, job.rows - 1) * job.x_stride + first + eight, N > 8 ? 8 : valid);
                UNROLL for (int j = 0; j < 8; ++j) UNROLL for (int c = 0; c < COLUMNS; ++c) {
                    const f32 weight = P::K_MAJOR ? loaded[c].at(eight + j) : loaded[j].at(c);
                    UNROLL for (int r = 0; r < ROWS; ++r)
                        run[r * COLUMNS + c] = fmaf(widen(x[r].get(j)), weight, run[r * COLUMNS + c]);
                }
            }
        }
        if constexpr (WIDTH == 1) {
            UNROLL for (int i = 0; i < OWN; ++i) sums[i].add(run[i]);
        } else {
            __shared__ f32 exchange[RESULTS][THREADS + 1];
            if (done > 0) __syncthreads();
            UNROLL for (int i = 0; i < RESULTS; ++i) exchange[i][threadIdx.x] = run[i];
            __syncthreads();
            UNROLL for (int i = 0; i < OWN; ++i) {
                if (member + i * WIDTH >= RESULTS) break;
                UNROLL for (int other = 0; other < WIDTH; ++other)
                    sums[i].add(exchange[member + i * WIDTH][P::K_MAJOR ? team * WIDTH + other : other * TEAMS + team]);
            }
        }
        UNROLL for (int i = 0; i < OWN; ++i) sums[i].end_step(done + WIDTH);
    }
    if (number != tile) return;
    UNROLL for (int i = 0; i < OWN; ++i)
        job.store(sums[i].total(), (member + i * WIDTH) / COLUMNS, (member + i * WIDTH) % COLUMNS);
}

// For many rows. A block takes ROWS x 64 of the result, a run at a time through shared memory, while
// the next is on its way to registers. A thread has ROWS / 16 x 4 of the sums. E is a
// `FusedEpilogue<4>`, which takes the place of `out`, or void.
template <class P, int ROWS, class E> INLINE void gemm_fma(Args in) {
    constexpr int COLUMNS = 64, TALL = ROWS / 16, V = TALL < 4 ? TALL : 4, LOADS = (4 * ROWS + THREADS - 1) / THREADS;
    static_assert(THREADS == 256);
    __shared__ __align__(16) f32 of_x[RUN][ROWS], of_weights[RUN][COLUMNS];
    const P product(in);
    // A thread loads eight neighbours at a time.
    const int x_row = threadIdx.x % ROWS, x_step = threadIdx.x / ROWS * 8 * LOADS;
    const int w_column = P::K_MAJOR ? threadIdx.x % COLUMNS : threadIdx.x % 8 * 8;
    const int w_step = P::K_MAJOR ? threadIdx.x / COLUMNS * 8 : threadIdx.x / 8;
    // A warp is 4 by 8 threads, so that its reads of shared memory are few.
    const int top = (threadIdx.x / 64 * 4 + lane() / 8) * TALL, left = (threadIdx.x / WARP % 2 * 8 + lane() % 8) * 4;

    for (u32 tile = blockIdx.x; tile < product.tiles(); tile += gridDim.x) {
        const auto job = product.template job<ROWS, COLUMNS>(tile);
        Pack<typename P::T, 8> x[LOADS];
        typename P::Weights::template Run<8> weights;
        const auto fetch = [&](i64 first) {
            const int depth = up_to(RUN, job.k - first);
            UNROLL for (int i = 0; i < LOADS; ++i) {
                const int step = x_step + 8 * i;
                x[i] = {}, x[i].load(job.x + x_row * job.x_stride + first + step, x_row < job.rows ? depth - step : 0);
            }
            const int down = depth - w_step, across = job.columns - w_column;
            weights = P::K_MAJOR ? job.weights.template load<8>(job.left + w_column, first + w_step, across > 0 ? down : 0)
                                 : job.weights.template load<8>(first + w_step, job.left + w_column, down > 0 ? across : 0);
        };

        OrderedSum sums[TALL * 4];
        fetch(0);
        for (i64 done = 1; (done - 1) * RUN < job.k; ++done) {
            __syncthreads();
            UNROLL for (int j = 0; j < 8; ++j) {
                UNROLL for (int i = 0; i < LOADS; ++i)
                    if (x_step < RUN) of_x[x_step + 8 * i + j][x_row] = widen(x[i].get(j));
                (P::K_MAJOR ? of_weights[w_step + j][w_column] : of_weights[w_step][w_column + j]) = weights.at(j);
            }
            __syncthreads();
            fetch(done * RUN);
            f32 run[TALL * 4] = {};
            _Pragma("unroll 8") for (int k = 0; k < RUN; ++k) {
                const auto right = *(const Vector<f32, 4>*)&of_weights[k][left];
                UNROLL for (int first = 0; first < TALL; first += V) {
                    const auto rows = *(const Vector<f32, V>*)&of_x[k][top + first];
                    UNROLL for (int i = 0; i < 4 * V; ++i)
                        run[4 * first + i] = fmaf(rows.items[i / 4], right.items[i % 4], run[4 * first + i]);
                }
            }
            UNROLL for (int i = 0; i < TALL * 4; ++i) sums[i].add(run[i]), sums[i].end_step(done);
        }
        const auto results = [&](int r) {
            Pack<typename P::Out, 4> four;
            UNROLL for (int c = 0; c < 4; ++c) four.set(c, job.finish(sums[4 * r + c].total(), top + r, left + c));
            return four;
        };
        if constexpr (same<E, void>) {
            UNROLL for (int r = 0; r < TALL; ++r) {
                if (top + r >= job.rows) break;
                results(r).store(job.out + (top + r) * job.out_stride + left, job.columns - left);
            }
        } else if (left < job.columns) {
            const E epilogue{product.further_args().cursor};
            UNROLL for (int r = 0; r < TALL; r += V)
                finish_rows<V, 1>(epilogue, [&](int i) { return results(r + i); }, job.top + top + r,
                                  job.top + job.rows, job.left + left);
        }
    }
}
