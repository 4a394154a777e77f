// Unblocked, right-looking Cholesky, LU with partial pivoting and Householder QR: LAPACK's POTF2,
// GETF2 and GEQR2. A block takes one small matrix, so a whole batch is one launch. They keep the CPU's
// conventions: its pivots, its signs, and NaNs that spread without an error.

// A block's copy of its matrix, IN_SHARED memory or else in the workspace. `threadIdx.x` picks the
// column, and `threadIdx.y` the row.
template <class T, bool IN_SHARED> struct Tile {
    T* corner;
    int pitch, step = 1;

    INLINE Tile(Args& in) {
        extern __shared__ f64 shared_tile[];
        T* in_workspace = in.address<T>();
        in_workspace += blockIdx.x * in.next();
        corner = IN_SHARED ? (T*)shared_tile : in_workspace;
        pitch = in.next();
    }

    INLINE Tile(const Matrix<T>& whole) : corner(whole.corner), pitch(whole.down), step(whole.across) {}

    INLINE T& operator()(int i, int j) const { return corner[i * pitch + j * step]; }

    // The rank-1 update `a(i, j) -= a(i, k) * a(k, j)`, for the rows `top..bottom` and the columns
    // `left..right`. With `LOWER`, what is above the diagonal may be left out.
    template <bool LOWER = false>
    INLINE void eliminate(int k, int top, int bottom, int left, int right) const {
        // These rows are read before any is written, so that their loads overlap.
        constexpr int ROWS = 4;
        const Tile& a = *this;
        for (int first = top + threadIdx.y * ROWS; first < bottom; first += blockDim.y * ROWS) {
            const int count = bottom - first, end = LOWER ? min(right, first + ROWS) : right;
            T factors[ROWS], x[ROWS];
            UNROLL for (int i = 0; i < ROWS; ++i) factors[i] = i < count ? -a(first + i, k) : 0;
            for (int j = left + threadIdx.x; j < end; j += blockDim.x) {
                const T above = a(k, j);
                UNROLL for (int i = 0; i < ROWS; ++i) x[i] = i < count ? a(first + i, j) : 0;
                UNROLL for (int i = 0; i < ROWS; ++i)
                    if (i < count) a(first + i, j) = fma(factors[i], above, x[i]);
            }
        }
        __syncthreads();
    }
};

INLINE int flat_thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

// The block visits `start..end`, or each place of a matrix, and then synchronizes.
template <class Visit> INLINE void each(int start, int end, Visit visit) {
    for (int i = start + flat_thread(); i < end; i += blockDim.x * blockDim.y) visit(i);
    __syncthreads();
}

template <class Visit> INLINE void each_place(int rows, int columns, Visit visit) {
    _Pragma("unroll 4") for (int i = threadIdx.y; i < rows; i += blockDim.y)
        for (int j = threadIdx.x; j < columns; j += blockDim.x) visit(i, j);
    __syncthreads();
}

// It stops at a pivot that is not positive, which `check_cholesky` then finds.
template <class T, bool IN_SHARED> INLINE void small_cholesky(Args in) {
    const Tile<T, IN_SHARED> a(in);
    const Matrix<T> from(in, blockIdx.x), to(in, blockIdx.x);
    const int side = in.next();
    each_place(side, side, [&](int i, int j) { a(i, j) = from(i, j); });
    for (int k = 0; k < side && a(k, k) > 0; ++k) {
        const T root = sqrt(a(k, k));
        each(k + 1, side, [&](int i) { a(k, i) = a(i, k) /= root; });
        if (flat_thread() == 0) a(k, k) = root;
        a.template eliminate<true>(k, k + 1, side, k + 1, side);
    }
    each_place(side, side, [&](int i, int j) { to(i, j) = j > i ? 0 : a(i, j); });
    if (flat_thread() == 0) in.address<i32>()[blockIdx.x] = 0;
}

// Leaves both factors in `a`, and tells `swapped` of each row's swap.
template <class T, bool IN_SHARED, class Note>
INLINE void factorize_lu(Tile<T, IN_SHARED> a, int rows, int columns, Note swapped) {
    __shared__ int best_row;
    for (int k = 0; k < min(rows, columns); ++k) {
        if (flat_thread() < WARP) {
            // The pivot is the first of the largest. A NaN neither gains that place nor loses it.
            T largest = -1;
            int best = rows;
            for (int i = k + flat_thread(); i < rows; i += WARP) {
                const T x = a(i, k), size = i == k && x != x ? highest<T>() : fabs(x);
                if (size > largest) largest = size, best = i;
            }
            const bool is_largest = reduce_lanes<fold::Max>(largest, WARP) == largest;
            best = reduce_lanes<fold::Min>(is_largest ? best : rows, WARP);
            if (flat_thread() == 0) swapped(k, best_row = best);
        }
        __syncthreads();
        each(0, columns, [&](int j) {
            const T upper = a(k, j), lower = a(best_row, j);
            a(best_row, j) = upper, a(k, j) = lower;
        });
        const T pivot = a(k, k);
        each(k + 1, pivot != 0 ? rows : 0, [&](int i) { a(i, k) /= pivot; });
        a.eliminate(k, k + 1, rows, k + 1, columns);
    }
}

template <class T, bool IN_SHARED> INLINE void small_lu(Args in) {
    const Tile<T, IN_SHARED> a(in);
    const Matrix<T> from(in, blockIdx.x), to(in, blockIdx.x);
    const Matrix<i64> pivots(in, blockIdx.x);
    const int rows = in.next(), columns = in.next();
    each_place(rows, columns, [&](int i, int j) { a(i, j) = from(i, j); });
    factorize_lu(a, rows, columns, [&](int k, int other) { pivots(k, 0) = other + 1; });
    each_place(rows, columns, [&](int i, int j) { to(i, j) = a(i, j); });
}

// GETRF multiplies by the reciprocal of a pivot, which overflows if that is subnormal. So where a finite
// matrix has got factors that are not, a block makes them again. Those always show in the diagonal, or
// in the column of its last element.
template <class T> INLINE void mend_lu(Args in) {
    const Matrix<T> from(in, blockIdx.x), factors(in, blockIdx.x);
    const Matrix<i64> pivots(in, blockIdx.x);
    const int rows = in.next(), columns = in.next(), last = min(rows, columns) - 1;
    bool is_finite = true;
    const auto look_at = [&](T x) { is_finite &= fabs(x) < highest<T>(); };
    each(0, rows, [&](int i) { look_at(factors(i, min(i, last))); });
    if (__syncthreads_and(is_finite)) return;
    is_finite = true;
    each_place(rows, columns, [&](int i, int j) { look_at(from(i, j)); });
    if (!__syncthreads_and(is_finite)) return;
    const Tile<T, false> a(factors);
    each_place(rows, columns, [&](int i, int j) { a(i, j) = from(i, j); });
    factorize_lu(a, rows, columns, [&](int k, int other) { pivots(k, 0) = other + 1; });
}

// The right-hand side stands beside the matrix. A `half` is as in `copy_matrix`: 1 reads the lower
// triangle, -1 the upper, and 0 all.
template <class T, bool IN_SHARED> INLINE void small_solve(Args in) {
    const Tile<T, IN_SHARED> a(in);
    const Matrix<T> left(in, blockIdx.x), right(in, blockIdx.x), x(in, blockIdx.x);
    const int side = in.next(), columns = in.next(), half = in.next(), end = side + columns;
    each_place(side, end, [&](int i, int j) { a(i, j) = j < side ? left(i, j) : right(i, j - side); });
    if (half == 0) factorize_lu(a, side, end, [](int, int) {});
    if (flat_thread() < WARP) {
        const i32 status = first_bad_pivot(a, side, flat_thread(), [](T x) { return x == 0; });
        if (flat_thread() == 0) in.address<i32>()[blockIdx.x] = status;
    }
    for (int step = 0; step < side; ++step) {
        const int k = half > 0 ? step : side - 1 - step;
        each(side, end, [&](int j) { a(k, j) /= a(k, k); });
        a.eliminate(k, half > 0 ? k + 1 : 0, half > 0 ? side : k, side, end);
    }
    // Adding 0 turns -0 into 0.
    each_place(side, columns, [&](int i, int j) { x(i, j) = a(i, side + j) + 0; });
}

// The tile is transposed: its rows are the matrix's columns, then those of `q`, and last the weights
// (LAPACK's tau) of the reflectors `I - weight * v @ v.T`. As in LAPACK, a `v` is stored below the
// matrix's diagonal, and its leading 1 is implicit.
template <class T, bool IN_SHARED> INLINE void small_qr(Args in) {
    const Tile<T, IN_SHARED> a(in);
    const Matrix<T> from(in, blockIdx.x), q(in, blockIdx.x), r(in, blockIdx.x);
    const int rows = in.next(), columns = in.next(), rank = min(rows, columns), last = columns + rank;
    each_place(last, rows, [&](int j, int i) { a(j, i) = j < columns ? from(i, j) : j - columns == i; });
    const auto after = [&](int k, auto visit) {
        _Pragma("unroll 4") for (int i = k + 1 + threadIdx.x; i < rows; i += blockDim.x) visit(i);
    };
    const auto reflect = [&](int k, int start, int end) {
        for (int first = start; first < end; first += blockDim.y) {
            // All lanes take part in a reduction, also those that have no column.
            const int j = first + threadIdx.y;
            T overlap = j < end && threadIdx.x == 0 ? a(j, k) : 0;
            if (j < end) after(k, [&](int i) { overlap = fma(a(k, i), a(j, i), overlap); });
            const T share = -a(last, k) * reduce_lanes<fold::Sum>(overlap, blockDim.x);
            if (j < end && threadIdx.x == 0) a(j, k) += share;
            if (j < end) after(k, [&](int i) { a(j, i) = fma(a(k, i), share, a(j, i)); });
        }
        __syncthreads();
    };
    for (int k = 0; k < rank; ++k) {
        // Scaled by a power of two, squares stay in range.
        T largest = fabs(a(k, k)), tail = 0;
        after(k, [&](int i) { largest = fmax(largest, fabs(a(k, i))); });
        const T unit = power_of_two(reduce_lanes<fold::Max>(largest, blockDim.x)), scale = 1 / unit;
        after(k, [&](int i) { tail = fma(a(k, i) * scale, a(k, i) * scale, tail); });
        tail = reduce_lanes<fold::Sum>(tail, blockDim.x);
        const T head = a(k, k) * scale, image = -copysign(sqrt(head * head + tail), head);
        __syncthreads();
        if (flat_thread() == 0) a(last, k) = tail == 0 ? 0 : (image - head) / image;
        each(k, tail == 0 ? 0 : rows, [&](int i) {
            a(k, i) = i == k ? image * unit : a(k, i) * scale / (head - image);
        });
        reflect(k, k + 1, columns);
    }
    for (int k = rank - 1; k >= 0; --k) reflect(k, columns + k, last);
    each_place(rows, rank, [&](int i, int j) { q(i, j) = a(columns + j, i); });
    each_place(rank, columns, [&](int i, int j) { r(i, j) = i > j ? 0 : a(j, i); });
}
