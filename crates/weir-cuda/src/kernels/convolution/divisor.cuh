// A length, and the magic number that turns a division by it into a multiplication; see `divide`.
template <class I> struct Divisor {
    I length;
    u64 magic;

    INLINE Divisor(Args& in) : length(in.next()), magic(in.next()) {}
    INLINE I take(I& number) const { return divide(number, length, magic); }
};
