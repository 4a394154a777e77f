// Direct convolution, with register tiling: for depthwise convolutions, those with few channels in a
// group, and those that cuDNN does not take. Chetlur et al., "cuDNN: Efficient Primitives for Deep
// Learning" (arXiv:1410.0759), has the implicit GEMM that the others get.
//
// A *place* is a spatial position, and a *tap* one of the filter's. The *source* is the array that
// the filter slides over: the input or, if BACKWARD, the output's gradient.
//
// A thread has V neighbouring features, of one group or, if DEPTHWISE, of V groups.
// Weights and their sums are laid out as [tap][channel][groups * features]. I is the integer type of
// offsets.

// The taps that fall inside the source for one place, and the source's place for the first.
template <class I> struct TapRange { I count, tap, source; };

template <class I> struct Axis {
    Divisor<I> places, taps, stride;
    I source_length, dilation, padding, tap_step, source_step;

    INLINE Axis(Args& in)
        : places(in), taps(in), stride(in), source_length(in.next()), dilation(in.next()),
          padding(in.next()), tap_step(in.next()), source_step(in.next()) {}

    INLINE bool holds(I source) const { return source >= 0 && source < source_length; }

    // The place of the source that `tap` reads for `place`. It may lie in the padding.
    template <bool BACKWARD> INLINE I source_place(I place, I tap) const {
        const I reach = tap * dilation - padding;
        I found = BACKWARD ? place - reach : place * stride.length + reach;
        return BACKWARD && found > 0 && stride.take(found) != 0 ? -1 : found;
    }

    // Takes this axis's coordinate off `number`.
    template <bool BACKWARD> INLINE TapRange<I> tap_range(I& number) const {
        const I place = places.take(number);
        I first = 0, count = 0;
        while (first < taps.length && !holds(source_place<BACKWARD>(place, first))) ++first;
        const I source = source_place<BACKWARD>(place, first);
        while (first + count * tap_step < taps.length && holds(source + count * source_step))
            ++count;
        return {count, first, source};
    }

    // The first output for which `tap` reads `source`, or a later place.
    INLINE I first_reaching(I source, I tap) const {
        I found = max(source + padding - tap * dilation, (I)0) + stride.length - 1;
        stride.take(found);
        return found;
    }
};

// Sums of products, for P images or channels that lie `spacing` apart on the left. A term is a run
// of C neighbours there, and as many steps on the right. The summation is blocked: short sums are
// added to long ones, which keeps those accurate.
template <class T, int V, bool DEPTHWISE, int P, int C = 1> struct BlockedSums {
    static constexpr int SHORT = 256 / C, N = DEPTHWISE ? V : C;
    Accumulator<T> recent[P * V] = {}, earlier[P * V] = {};
    int until_flush = SHORT;

    template <class I>
    INLINE void add(const T* left, I left_step, const T* right, I right_step, I count,
                    I spacing) {
        // Steps are whole packs, so the first term's alignment is that of all.
        const bool aligned = (u64)left % (N * sizeof(T)) == 0 && (u64)right % (V * sizeof(T)) == 0;
        while (count > 0) {
            const int terms = min(count, (I)until_flush);
            if (aligned) add_terms<true>(left, left_step, right, right_step, terms, spacing);
            else add_terms<false>(left, left_step, right, right_step, terms, spacing);
            count -= terms, until_flush -= terms;
            if (until_flush == 0) {
                UNROLL for (int j = 0; j < P * V; ++j) earlier[j] += recent[j], recent[j] = 0;
                until_flush = SHORT;
            }
        }
    }

    template <bool ALIGNED, class I>
    INLINE void add_terms(const T*& left, I left_step, const T*& right, I right_step, int terms,
                          I spacing) {
        _Pragma("unroll (C > 1 ? 1 : 2)") for (int i = 0; i < terms; ++i) {
            Pack<T, N> a[P];
            UNROLL for (int p = 0; p < P; ++p) a[p] = fetch<N, ALIGNED>(left + p * spacing);
            UNROLL for (int c = 0; c < C; ++c) {
                const Pack<T, V> b = fetch<V, ALIGNED>(right);
                UNROLL for (int j = 0; j < P * V; ++j) {
                    const T factor = a[j / V].get(DEPTHWISE ? j % V : c);
                    recent[j] = fma(widen(factor), widen(b.get(j % V)), recent[j]);
                }
                right += right_step;
            }
            left += left_step;
        }
    }

    template <int COUNT, bool ALIGNED> static INLINE Pack<T, COUNT> fetch(const T* from) {
        typedef Pack<T, COUNT> Whole;
        struct alignas(COUNT * sizeof(T) < 4 ? 4 : COUNT * sizeof(T)) Placed { Whole whole; };
        if constexpr (ALIGNED && COUNT > 1) {
            const Placed placed = *(const Placed*)from;
            return placed.whole;
        } else {
            Whole whole;
            whole.load(from, COUNT, 1);
            return whole;
        }
    }

    template <class R> INLINE void store(R* to, int p) const {
        Pack<R, V> results;
        UNROLL for (int j = 0; j < V; ++j)
            results.set(j, cast<R>(earlier[p * V + j] + recent[p * V + j]));
        results.store(to, V);
    }
};

// What both kernels are given first. Channels are the source's, and features are the other array's.
template <class T, class I, int V, bool DEPTHWISE> struct Geometry {
    const T *source, *factors;
    Axis<I> deep, down, across;
    Divisor<I> packs, channels, features;
    I pixel, threads;

    INLINE Geometry(Args& in)
        : source(in.address<T>()), factors(in.address<T>()), deep(in), down(in), across(in),
          packs(in), channels(in), features(in), pixel(in.next()), threads(in.next()) {}

    INLINE I width() const { return packs.length * V; }

    // The first channel of the source that a feature reads.
    INLINE const T* source_of(I feature) const {
        if (DEPTHWISE) return source + feature;
        features.take(feature);
        return source + feature * channels.length;
    }

    INLINE I offset(I image, I z, I y, I x) const {
        const I row = (image * deep.source_length + z) * down.source_length + y;
        return (row * across.source_length + x) * pixel;
    }
};

// An output or, if BACKWARD, an input's gradient. A thread has one place of P images.
template <class T, class I, int V, bool DEPTHWISE, bool BACKWARD, int P, int C>
INLINE void direct_convolution(Args in) {
    const Geometry<T, I, V, DEPTHWISE> of(in);
    if (thread_number() >= (u64)of.threads) return;
    I image = thread_number();
    T* out = in.address<T>() + image * V;
    const I batch = in.next(), image_size = in.next(), spacing = in.next();
    const I feature = of.packs.take(image) * V, channels = DEPTHWISE ? 1 : of.channels.length;
    const TapRange<I> across = of.across.template tap_range<BACKWARD>(image);
    const TapRange<I> down = of.down.template tap_range<BACKWARD>(image);
    const TapRange<I> deep = of.deep.template tap_range<BACKWARD>(image);
    const I tap_size = channels * of.width(), tap_step = of.across.tap_step * tap_size;
    const I step = of.across.source_step * of.pixel;
    const T* source = of.source_of(feature);
    // The last threads repeat some images of those before them, with the same results.
    const I first = min(image * P, batch - P);
    out += (first - image) * image_size;

    BlockedSums<T, V, DEPTHWISE, P, C> sums;
    for (I i = 0; i < deep.count; ++i) {
        const I z = deep.source + i * of.deep.source_step;
        const I plane = (deep.tap + i * of.deep.tap_step) * of.down.taps.length + down.tap;
        for (I j = 0; j < down.count; ++j) {
            const I y = down.source + j * of.down.source_step;
            const I tap = (plane + j * of.down.tap_step) * of.across.taps.length + across.tap;
            const T* row = source + of.offset(first, z, y, across.source);
            const T* weights = of.factors + tap * tap_size + feature;
            if (C == 1 && channels == 1) {
                sums.add(row, step, weights, tap_step, across.count, spacing);
            } else {
                for (I k = 0; k < across.count; ++k)
                    sums.add(row + k * step, (I)C, weights + k * tap_step, of.width(),
                             channels / C, spacing);
            }
        }
    }
    UNROLL for (int p = 0; p < P; ++p) sums.store(out + p * image_size, p);
}

// The weights' gradient, with split-K over the output's places. A thread has P channels.
template <class T, class I, int V, bool DEPTHWISE, int P> INLINE void direct_weight_gradient(Args in) {
    const Geometry<T, I, V, DEPTHWISE> of(in);
    if (thread_number() >= (u64)of.threads) return;
    I split = thread_number();
    Accumulator<T>* out = in.address<Accumulator<T>>();
    const I places = in.next(), split_places = in.next();
    const I feature = of.packs.take(split) * V;
    out += split * P * of.width() + feature;
    const I channel = Divisor<I>(in).take(split) * P;
    const I k = of.across.taps.take(split), j = of.down.taps.take(split), i = of.deep.taps.take(split);
    const I low = of.across.first_reaching(0, k);
    const I past = of.across.first_reaching(of.across.source_length, k);
    const I high = min(past, of.across.places.length);
    const T* source = of.source_of(feature) + channel;

    BlockedSums<T, V, DEPTHWISE, P> sums;
    const I end = min(places, (split + 1) * split_places);
    for (I place = split * split_places; place < end;) {
        I image = place;
        const I at = of.across.places.take(image), row = place - at, first = max(at, low);
        const I y = of.down.template source_place<false>(of.down.places.take(image), j);
        const I z = of.deep.template source_place<false>(of.deep.places.take(image), i);
        const I count = min(high, end - row) - first;
        if (count > 0 && of.down.holds(y) && of.deep.holds(z)) {
            const I x = of.across.template source_place<false>(first, k);
            const T* outputs = of.factors + (row + first) * of.width() + feature;
            const I step = of.across.stride.length * of.pixel;
            sums.add(source + of.offset(image, z, y, x), step, outputs, of.width(), count, (I)1);
        }
        place = row + of.across.places.length;
    }
    UNROLL for (int p = 0; p < P; ++p) sums.store(out + p * of.width(), p);
}
