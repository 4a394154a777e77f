// Gather and scatter. A *position* is one element of the index arrays, and a *place* is the slice of
// the target that it selects.
//
// Scatters are deterministic, so they use no floating-point atomics. In general they sort the updates
// by place and do a segmented reduction (`scatter_segments`). The other kernels are for small cases.

// How many earlier positions a thread with a bad index searches for another.
constexpr i64 FAULT_LOOK_BACK = 1 << 20;

// One array of indices, of type T.
template <class T> struct Index {
    // Adds the offset that the index at `at` chooses. One that is out of range gives `bit`, and is
    // written to its fault slot if that is among `reported`.
    static INLINE u64 resolve(Args& in, i64* faults, i64 at, u64 bit, u64 reported, i64& offset) {
        const i64 index = in.address<T>()[at], length = in.next(), stride = in.next();
        const i64 fault = in.next(), place = is_signed<T> && index < 0 ? index + length : index;
        const bool inside = (u64)place < (u64)length;
        if (inside) offset += place * stride;
        else if (bit & reported) faults[fault] = index;
        return inside ? 0 : bit;
    }
};

// All of a kernel's indices, over positions of RANK dimensions.
template <bool HAS_SLOTS, int RANK, class... Ts> struct Indices {
    // Like Index::resolve, with one bit for each array.
    static INLINE u64 visit(Args in, i64 position, u64 reported, i64& offset) {
        i64* faults = in.address<i64>();
        i64 at[sizeof...(Ts)] = {};
        UNROLL for (int d = 0; d < RANK; ++d) {
            const i64 coordinate = d + 1 < RANK ? in.coordinate(position) : position;
            offset += coordinate * in.next();
            UNROLL for (int i = 0; i < sizeof...(Ts); ++i) at[i] += coordinate * in.next();
        }
        u64 bad = 0;
        int i = 0;
        ((bad |= Index<Ts>::resolve(in, faults, at[i], 1ull << i, reported, offset), ++i), ...);
        return bad;
    }

    // Adds the offset that `position` chooses. False if an index is out of range.
    static INLINE bool resolve(Args in, i64 position, bool reports, i64& offset) {
        const u64 bad = visit(in, position, 0, offset);
        if (HAS_SLOTS && bad && reports) {
            // Only the first bad index is reported, so a thread searches back for an earlier one.
            u64 first = bad;
            i64 unused = 0;
            const i64 stop = max(position - FAULT_LOOK_BACK, (i64)0);
            _Pragma("unroll 1") for (i64 earlier = position - 1; first && earlier >= stop; --earlier)
                first &= ~visit(in, earlier, 0, unused);
            if (first) visit(in, position, first, unused);
        }
        return !bad;
    }
};

// A thread copies V elements of a slice's last dimension. The slice has RANK more dimensions.
template <class T, int V, int RANK, class IndexSet> INLINE void gather(Args in) {
    i64 number = thread_number();
    if (number >= in.next()) return;
    const T* source = in.address<T>();
    T* out = in.address<T>();
    const i64 width = in.next(), stride = in.next(), column = in.coordinate(number) * V;
    out += number * width + column;
    i64 offset = column * stride;
    UNROLL for (int d = 0; d < RANK; ++d) {
        const i64 coordinate = in.coordinate(number);
        offset += coordinate * in.next();
    }
    const int valid = min(width - column, (i64)V);
    Pack<T, V> pack;
    if (IndexSet::resolve(in, number, column == 0, offset)) pack.load(source + offset, valid);
    pack.store(out, valid);
}

// What every scatter kernel is told first.
template <class T, class Fold> struct Scatter {
    typedef Accumulator<T> A;
    T* target;
    const T* updates;
    // Null, or the row of each position counted from 1: a gather that is fused into the scatter.
    const u32* picks;
    i64 batch, count, places, slice, strides[3];

    INLINE Scatter(Args& in)
        : target(in.address<T>()), updates(in.address<T>()), picks(in.address<u32>()),
          batch(in.next()), count(in.next()), places(in.next()), slice(in.next()),
          strides{in.next(), in.next(), in.next()} {}

    // Negative for a row of zeros.
    INLINE i64 row(i64 item, i64 position) const {
        return picks ? (i64)picks[item * count + position] - 1 : position;
    }

    INLINE const T* in_row(i64 item, i64 row, i64 column) const {
        return updates + item * strides[0] + row * strides[1] + column * strides[2];
    }

    INLINE A update(i64 item, i64 position, i64 column) const {
        const i64 picked = row(item, position);
        return widen(picked < 0 ? from_bits<T>(0) : *in_row(item, picked, column));
    }

    // `place` counts through the whole batch.
    INLINE T& at(i64 place, i64 column) const { return target[place * slice + column]; }

    static INLINE T combine(T old, A update) { return narrow<T>(Fold::apply(widen(old), update)); }
};

// For few updates: a thread applies all those of one column, in turn.
template <class T, class Fold, class IndexSet> INLINE void scatter_serial(Args in) {
    const Scatter<T, Fold> s(in);
    i64 item = thread_number();
    const i64 column = in.coordinate(item);
    if (item >= s.batch) return;
    for (i64 position = 0; position < s.count; ++position) {
        i64 place = item * s.places;
        if (IndexSet::resolve(in, item * s.count + position, column == 0, place))
            s.at(place, column) = s.combine(s.at(place, column), s.update(item, position, column));
    }
}

// The same for up to COUNT updates that must not be rounded one by one. The first update of each
// place takes in the later ones, in registers.
template <class T, class Fold, int COUNT, class IndexSet> INLINE void scatter_in_registers(Args in) {
    constexpr i64 NONE = -1;
    const Scatter<T, Fold> s(in);
    i64 item = thread_number();
    const i64 column = in.coordinate(item);
    if (item >= s.batch) return;
    i64 places[COUNT];
    Accumulator<T> values[COUNT] = {};
    UNROLL for (int e = 0; e < COUNT; ++e) {
        i64 place = item * s.places;
        const bool exists = e < s.count && IndexSet::resolve(in, item * s.count + e, column == 0, place);
        places[e] = exists ? place : NONE;
        if (exists) values[e] = s.update(item, e, column);
    }
    UNROLL for (int e = 0; e < COUNT; ++e) {
        if (places[e] == NONE) continue;
        Accumulator<T> total = Fold::apply(widen(s.at(places[e], column)), values[e]);
        UNROLL for (int later = e + 1; later < COUNT; ++later) {
            if (places[later] != places[e]) continue;
            total = Fold::apply(total, values[later]);
            places[later] = NONE;
        }
        s.at(places[e], column) = narrow<T>(total);
    }
}

// For few places: a block looks through all the indices for those that choose its place.
template <class T, class Fold, class IndexSet> INLINE void scatter_by_search(Args in) {
    typedef Accumulator<T> A;
    const Scatter<T, Fold> s(in);
    i64 item = blockIdx.x;
    const i64 column = in.coordinate(item) * blockDim.x + threadIdx.x;
    const i64 place = in.coordinate(item);
    A total[1] = {Fold::template identity<A>()};
    int last[1] = {-1};
    if (column < s.slice) {
        _Pragma("unroll 4") for (int position = threadIdx.y; position < s.count; position += blockDim.y) {
            const A update = s.update(item, position, column);
            i64 chosen = 0;
            const bool reports = place == 0 && column == 0;
            if (IndexSet::resolve(in, item * s.count + position, reports, chosen) && chosen == place)
                total[0] = Fold::apply(total[0], update), last[0] = position;
        }
    }
    reduce_y<fold::Max>(last);
    if constexpr (!same<Fold, fold::Assign>) reduce_y<Fold>(total);
    if (threadIdx.y != 0 || last[0] < 0) return;
    T& element = s.at(item * s.places + place, column);
    if constexpr (same<Fold, fold::Assign>) total[0] = s.update(item, last[0], column);
    element = s.combine(element, total[0]);
}

// For assignments: each place's claim becomes the last position that selects it, counted from 1. Late
// positions go first, so that where places are `crowded` most others can see that they have lost.
template <class IndexSet> INLINE void scatter_claims(Args in) {
    const i64 number = in.next() - 1 - (i64)thread_number();
    if (number < 0) return;
    u32* claims = in.address<u32>();
    const bool crowded = in.next();
    i64 item = number;
    const u32 claim = in.coordinate(item) + 1;
    i64 place = item * in.next();
    if (!IndexSet::resolve(in, number, true, place)) return;
    if (!crowded || *(volatile u32*)(claims + place) < claim) atomicMax(claims + place, claim);
}

// A thread gives one element of the target the update that has claimed its place.
template <class T, class Fold> INLINE void scatter_claimed(Args in) {
    const Scatter<T, Fold> s(in);
    i64 place = thread_number();
    const i64 column = in.coordinate(place);
    i64 item = place;
    in.coordinate(item);
    if (item >= s.batch) return;
    if (const u32 claim = in.address<u32>()[place])
        s.at(place, column) = narrow<T>(s.update(item, claim - 1, column));
}

// The place that each position selects, to be sorted. Faults get the place after the last.
template <class Key, class IndexSet> INLINE void scatter_places(Args in) {
    const i64 position = thread_number();
    if (position >= in.next()) return;
    Key* keys = in.address<Key>();
    const i64 places = in.next();
    i64 place = 0;
    keys[position] = IndexSet::resolve(in, position, true, place) ? place : places;
}

// An entry's place where its index is out of range, and where it stands for no update at all.
constexpr i64 NO_PLACE = -1, NO_UPDATE = -2;

// The place of each sorted position, counted through the whole batch.
template <class Key> INLINE void scatter_sorted_places(Args in) {
    const i64 entry = thread_number();
    if (entry >= in.next()) return;
    const Key* keys = in.address<Key>();
    const u32* positions = in.address<u32>();
    i64* sorted = in.address<i64>();
    const i64 places = in.next();
    i64 item = entry;
    const i64 first = entry - in.coordinate(item), place = keys[first + positions[entry]];
    sorted[entry] = place < places ? item * places + place : NO_PLACE;
}

// What a level of a segmented reduction combines: values that are sorted by place.
struct Entry {
    i64 place;
    // Of its row among the level's values, in elements.
    i64 offset;
};

// The offset of an entry that has no row: zeros at the first level, and later no update at all.
constexpr i64 NO_ROW = (i64)1 << 62;

// A level of a segmented reduction: it combines runs of entries that have one place. A thread takes V
// columns of a chunk of entries, so a crowded place is no slower than many small ones. A chunk's first
// and last runs may go on in other chunks, so they become two entries of the next level. The first
// level's entries are the updates; the last has one chunk.
//
// Finding an update's row takes up to three loads in a chain, which all its columns share. So a block
// that has at most STAGED entries first looks them all up at once, into shared memory. A thread
// has the loads of GROUP entries in flight together.
template <class T, class Fold, int V, bool FIRST, int STAGED, int GROUP>
INLINE void scatter_segments(Args in, u64 flags) {
    const DependentLaunch launch(flags);
    typedef Accumulator<T> A;
    constexpr i64 PAST_THE_CHUNK = -3;
    const Scatter<T, Fold> s(in);
    const i64 entries = in.next(), length = in.next();
    const i64* sorted = in.address<i64>();
    const u64 payload = in.next();
    i64* next_places = in.address<i64>();
    A* next_values = in.address<A>();
    const Args by_columns = in;
    i64 chunk = thread_number();
    const i64 column = in.coordinate(chunk) * V;

    const auto look_up = [&](i64 entry) {
        if constexpr (FIRST) {
            i64 item = entry;
            Args(in).coordinate(item);
            const i64 row = s.row(item, pointer<u32>(payload)[entry]);
            return Entry{sorted[entry], row < 0 ? NO_ROW : item * s.strides[0] + row * s.strides[1]};
        } else {
            // An entry that has no update is the second of a pair, and takes the place of the first.
            const i64 place = sorted[entry], first = sorted[entry & ~1];
            return place == NO_UPDATE ? Entry{first, NO_ROW} : Entry{place, entry * s.slice};
        }
    };
    __shared__ Entry staged[STAGED + 1];
    int staged_at = 0;
    if constexpr (STAGED > 0) {
        i64 first = (i64)blockIdx.x * blockDim.x, last = first + blockDim.x - 1;
        Args(by_columns).coordinate(first), Args(by_columns).coordinate(last);
        const int count = min((last + 1) * length, entries) - first * length;
        _Pragma("unroll 2") for (int e = threadIdx.x; e < count; e += blockDim.x)
            staged[e] = look_up(first * length + e);
        staged_at = (chunk - first) * length;
        __syncthreads();
    }
    const int count = min(length, entries - chunk * length);
    const auto entry = [&](int e) {
        e = min(e, count - 1);
        return STAGED > 0 ? staged[staged_at + e] : look_up(chunk * length + e);
    };

    A total[V] = {};
    bool is_open = false, is_first_run = true;
    _Pragma("unroll 1") for (int base = 0; base < count; base += GROUP) {
        Entry group[GROUP + 1];
        UNROLL for (int e = 0; e <= GROUP; ++e) {
            group[e] = entry(base + e);
            if (base + e >= count) group[e] = {PAST_THE_CHUNK, NO_ROW};
        }
        Pack<T, V> updates[GROUP], old[GROUP];
        Pack<A, V> partials[GROUP];
        UNROLL for (int e = 0; e < GROUP; ++e) {
            const auto [place, offset] = group[e];
            if (offset != NO_ROW) {
                if constexpr (FIRST) updates[e].load(s.updates + column * s.strides[2] + offset, V);
                else partials[e].load(pointer<A>(payload) + column + offset, V);
            }
            if (place != group[e + 1].place && place >= 0) old[e].load(&s.at(place, column), V);
        }

        UNROLL for (int e = 0; e < GROUP; ++e) {
            if (base + e >= count) continue;
            const auto [place, offset] = group[e];
            UNROLL for (int j = 0; j < V; ++j) {
                const A value = FIRST ? widen(updates[e].get(j)) : partials[e].get(j);
                if (FIRST || offset != NO_ROW) total[j] = is_open ? Fold::apply(total[j], value) : value;
            }
            is_open = place == group[e + 1].place;
            if (is_open) continue;
            const bool is_last_run = base + e + 1 == count;
            if (entries > length && (is_first_run || is_last_run)) {
                const i64 next = 2 * chunk + !is_first_run;
                Pack<A, V> partial;
                UNROLL for (int j = 0; j < V; ++j) partial.set(j, total[j]);
                partial.store(next_values + next * s.slice + column, V);
                if (column == 0) next_places[next] = place;
                if (column == 0 && is_first_run && is_last_run) next_places[next + 1] = NO_UPDATE;
            } else if (place >= 0) {
                Pack<T, V> result;
                UNROLL for (int j = 0; j < V; ++j) result.set(j, s.combine(old[e].get(j), total[j]));
                result.store(&s.at(place, column), V);
            }
            is_first_run = false;
        }
    }
}
