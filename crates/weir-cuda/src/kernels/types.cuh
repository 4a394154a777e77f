// Element types, and conversions between them. NVRTC compiles this with no headers, and with
// every function a device function.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;

#define INLINE __forceinline__
// For long functions, which would be compiled once for each element of an unrolled loop.
#define OUTLINE __noinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct alignas(8) c64 { f32 re, im; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T> constexpr bool is_real = same<T, f32> || same<T, f64>;
template <class T>
constexpr bool is_signed = same<T, i8> || same<T, i16> || same<T, i32> || same<T, i64>;

template <bool FIRST, class A, class B> struct Choose { typedef A type; };
template <class A, class B> struct Choose<false, A, B> { typedef B type; };

// The type that arithmetic on T is done in.
template <class T> using Accumulator = typename Choose<is_half<T>, f32, T>::type;
// An unsigned integer that holds T, and whose arithmetic wraps.
template <class T> using Bits = typename Choose<sizeof(T) == 8, u64, u32>::type;

template <class T> INLINE Bits<T> to_bits(T x) {
    if constexpr (is_half<T>) return x.bits;
    else if constexpr (same<T, f32>) return __float_as_uint(x);
    else if constexpr (same<T, f64>) return __double_as_longlong(x);
    else if constexpr (same<T, c64>) return to_bits(x.re) | (u64)to_bits(x.im) << 32;
    else if constexpr (sizeof(T) == 1) return (u8)x;
    else if constexpr (sizeof(T) == 2) return (u16)x;
    else return x;
}

// The element in the low bytes of `bits`.
template <class T> INLINE T from_bits(Bits<T> bits) {
    if constexpr (is_half<T>) return T{(u16)bits};
    else if constexpr (same<T, f32>) return __uint_as_float(bits);
    else if constexpr (same<T, f64>) return __longlong_as_double(bits);
    else if constexpr (same<T, c64>) return {from_bits<f32>(bits), from_bits<f32>(bits >> 32)};
    else if constexpr (same<T, bool>) return (u8)bits != 0;
    else return (T)bits;
}

template <class T> INLINE T widen(T x) { return x; }
INLINE f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE f32 widen(f16 x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

template <class T> INLINE T narrow(Accumulator<T> x) { return x; }
template <> INLINE f16 narrow<f16>(f32 x) {
    f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
    return half;
}
template <> INLINE bf16 narrow<bf16>(f32 x) {
    u32 bits = to_bits(x);
#if __CUDA_ARCH__ >= 800
    // The form for pairs has the higher throughput.
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
#else
    bits = x != x ? 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1);
#endif
    return {(u16)(bits >> 16)};
}

template <class T, class S> INLINE T cast(S x) {
    if constexpr (same<T, S>) return x;
    else if constexpr (is_half<S>) return cast<T>(widen(x));
    else if constexpr (same<S, c64> && same<T, bool>) return x.re != 0 || x.im != 0;
    else if constexpr (same<S, c64>) return cast<T>(x.re);
    else if constexpr (is_half<T>) return narrow<T>((f32)x);
    else if constexpr (same<T, c64>) return {(f32)x, 0};
    else if constexpr (same<T, bool>) return x != 0;
    else if constexpr (is_real<T> || !is_real<S>) return (T)x;
    else if (x != x) return 0;
    else if constexpr (same<T, u64>) return same<S, f32> ? __float2ull_rz(x) : __double2ull_rz(x);
    else if constexpr (same<T, i64>) return same<S, f32> ? __float2ll_rz(x) : __double2ll_rz(x);
    else if constexpr (same<T, u32>) return same<S, f32> ? __float2uint_rz(x) : __double2uint_rz(x);
    else return (T)(same<S, f32> ? __float2int_rz(x) : __double2int_rz(x));
}

template <class T> INLINE T highest() {
    if constexpr (is_real<T>) return from_bits<f32>(0x7f800000);
    else if constexpr (same<T, c64>) return {highest<f32>(), highest<f32>()};
    else return (T)(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
}

template <class T> INLINE T lowest() {
    if constexpr (is_real<T>) return -highest<T>();
    else if constexpr (same<T, c64>) return {lowest<f32>(), lowest<f32>()};
    else return is_signed<T> ? (T)~(u64)highest<T>() : (T)0;
}

template <class T> INLINE bool is_nan(T x) { return x != x; }
INLINE bool is_nan(c64 z) { return z.re != z.re || z.im != z.im; }
