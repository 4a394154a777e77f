// Operations on elements, named as in weir-ir. The 16-bit floats are widened before they get here.

namespace op {

#define REAL_FUNCTION(LINKAGE, Name, function)          \
    LINKAGE f32 Name(f32 x) { return function##f(x); }  \
    OUTLINE f64 Name(f64 x) { return function(x); }

REAL_FUNCTION(INLINE, Expm1, expm1)
REAL_FUNCTION(INLINE, Erf, erf)
REAL_FUNCTION(INLINE, ErfInv, erfinv)
REAL_FUNCTION(INLINE, Exp, exp)
REAL_FUNCTION(INLINE, Log, log)
REAL_FUNCTION(INLINE, Log2, log2)
REAL_FUNCTION(INLINE, Log10, log10)
REAL_FUNCTION(INLINE, Log1p, log1p)
REAL_FUNCTION(INLINE, Tanh, tanh)
REAL_FUNCTION(OUTLINE, Sin, sin)
REAL_FUNCTION(OUTLINE, Cos, cos)
REAL_FUNCTION(OUTLINE, Tan, tan)
REAL_FUNCTION(OUTLINE, Asin, asin)
REAL_FUNCTION(OUTLINE, Acos, acos)
REAL_FUNCTION(OUTLINE, Atan, atan)
REAL_FUNCTION(OUTLINE, Sinh, sinh)
REAL_FUNCTION(OUTLINE, Cosh, cosh)
REAL_FUNCTION(OUTLINE, Asinh, asinh)
REAL_FUNCTION(OUTLINE, Acosh, acosh)
REAL_FUNCTION(OUTLINE, Atanh, atanh)

template <class T> INLINE T Floor(T x) { return floor(x); }
template <class T> INLINE T Ceil(T x) { return ceil(x); }
template <class T> INLINE T Round(T x) { return rint(x); }
template <class T> INLINE T Trunc(T x) { return trunc(x); }
template <class T> INLINE T Sqrt(T x) { return sqrt(x); }
template <class T> INLINE T Rsqrt(T x) { return 1 / sqrt(x); }
template <class T> INLINE T Sign(T x) { return (T)((x > 0) - (x < 0)); }
template <class T> INLINE T Not(T x) { return ~x; }
INLINE bool Not(bool x) { return !x; }

// Activations are often the epilogues of products, where every instruction counts. So in float32 these
// have no branch, and take a subnormal result for zero.
INLINE f32 exp2_unit(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE f32 Sigmoid(f32 x) {
    x = 1 + Exp(-x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The logarithm of the tail is a minimax polynomial, weighted by the tail. It falls without end.
INLINE f32 NormalCdf(f32 x) {
    const f32 terms[] = {-2.008025e-8f, 6.6269075e-7f, -9.1754355e-6f, 6.776719e-5f, -0.00025513314f,
                         -4.165021e-5f, 0.0069890413f, -0.05246526f, -0.45921415f, -1.1511048f, -1};
    f32 logarithm = terms[0];
    UNROLL for (int i = 1; i < 11; ++i) logarithm = fmaf(logarithm, fabsf(x), terms[i]);
    const f32 tail = exp2_unit(logarithm);
    return x > 0 ? 1 - tail : tail;
}

INLINE f32 NormalPdf(f32 x) { return exp2_unit(fmaf(x * x, -0.72134752f, -1.32574806f)); }

INLINE f64 Sigmoid(f64 x) { return 1 / (1 + Exp(-x)); }
OUTLINE f64 NormalCdf(f64 x) { return normcdf(x); }
INLINE f64 NormalPdf(f64 x) { return Exp(x * x * -0.5) * 0.3989422804014327; }

template <class T> using Wrapping = typename Choose<is_real<T>, T, Bits<T>>::type;

template <class T> INLINE T Neg(T x) { return -(Wrapping<T>)x; }
template <class T> INLINE T Add(T a, T b) { return (Wrapping<T>)a + (Wrapping<T>)b; }
template <class T> INLINE T Sub(T a, T b) { return (Wrapping<T>)a - (Wrapping<T>)b; }
template <class T> INLINE T Mul(T a, T b) { return (Wrapping<T>)a * (Wrapping<T>)b; }
template <class T> INLINE T Div(T a, T b) { return a / b; }
template <class T> INLINE bool Eq(T a, T b) { return a == b; }
template <class T> INLINE bool Lt(T a, T b) { return a < b; }
template <class T> INLINE bool Le(T a, T b) { return a <= b; }
template <class T> INLINE T And(T a, T b) { return a & b; }
template <class T> INLINE T Or(T a, T b) { return a | b; }
template <class T> INLINE T Xor(T a, T b) { return a ^ b; }
template <class T> OUTLINE T Atan2(T a, T b) { return atan2(a, b); }

INLINE c64 Add(c64 a, c64 b) { return {a.re + b.re, a.im + b.im}; }
INLINE c64 Sub(c64 a, c64 b) { return {a.re - b.re, a.im - b.im}; }
INLINE c64 Mul(c64 a, c64 b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
INLINE bool Eq(c64 a, c64 b) { return a.re == b.re && a.im == b.im; }
INLINE bool Lt(c64 a, c64 b) {
    return !is_nan(a) && !is_nan(b) && (a.re < b.re || (a.re == b.re && a.im < b.im));
}
INLINE bool Le(c64 a, c64 b) { return Lt(a, b) || Eq(a, b); }

template <class T> INLINE bool Ne(T a, T b) { return !Eq(a, b); }
template <class T> INLINE T XMulY(T a, T b) { return Eq(a, T{}) ? T{} : Mul(a, b); }
template <class T> INLINE T XDivY(T a, T b) { return a == 0 ? (T)0 : a / b; }
template <class T> INLINE T Max(T a, T b) { return Lt(b, a) || is_nan(a) ? a : b; }
template <class T> INLINE T Min(T a, T b) { return Lt(a, b) || is_nan(a) ? a : b; }

template <class T> INLINE T Abs(T x) {
    if constexpr (is_real<T>) return fabs(x);
    else return x < 0 ? Neg(x) : x;
}

template <class T> OUTLINE T Pow(T base, T exponent) {
    if constexpr (is_real<T>) {
        return pow(base, exponent);
    } else {
        T power = exponent < 0 ? 0 : 1;
        for (; exponent > 0; exponent >>= 1, base = Mul(base, base))
            if (exponent & 1) power = Mul(power, base);
        return power;
    }
}

template <class T> INLINE T FloorDiv(T a, T b) {
    if (b == 0) return 0;
    if (is_signed<T> && b == (T)-1) return Neg(a);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class T> OUTLINE T Rem(T a, T b) {
    T rest;
    if constexpr (is_real<T>) {
        rest = fmod(a, b);
    } else {
        if (b == 0) return a;
        rest = is_signed<T> && b == (T)-1 ? 0 : a % b;
    }
    return rest != 0 && (rest < 0) != (b < 0) ? Add(rest, b) : rest;
}

template <class T> INLINE T LogAddExp(T a, T b) {
    T high = Max(a, b), low = Min(a, b);
    // Infinities have no difference. Adding 0 for them still turns -0 into log(1), which is +0.
    return high + (low == lowest<T>() || high == highest<T>() ? (T)0 : Log1p(Exp(low - high)));
}

template <class T> INLINE T Shl(T a, T count) {
    return (u64)count < 8 * sizeof(T) ? (T)((Bits<T>)a << count) : (T)0;
}

template <class T> INLINE T Shr(T a, T count) {
    return (u64)count < 8 * sizeof(T) ? (T)(a >> count) : (T)(a < 0 ? -1 : 0);
}

INLINE u32 RandomWord(u64 key, u32 index, u32 count) {
    const u32 half = count - count / 2, low = index < half ? index : index - half;
    const u32 keys[3] = {(u32)(key >> 32), (u32)key, (u32)(key >> 32) ^ (u32)key ^ 0x1BD11BDA};
    const int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    u32 x = low + keys[0], y = (low + half < count ? low + half : 0) + keys[1];
    UNROLL for (int group = 0; group < 5; ++group) {
        UNROLL for (int round = 0; round < 4; ++round) {
            x += y;
            y = __funnelshift_l(y, y, rotations[group % 2][round]) ^ x;
        }
        x += keys[(group + 1) % 3];
        y += keys[(group + 2) % 3] + group + 1;
    }
    return index < half ? x : y;
}

}  // namespace op

// Hopper rounds bfloat16 arithmetic itself, to the bits that a detour through f32 gives.
namespace brain {

#if __CUDA_ARCH__ >= 900
#define BRAIN_OP(Name, instruction)                                                              \
    INLINE bf16 Name(bf16 a, bf16 b) {                                                           \
        asm(instruction ".rn.bf16 %0, %1, %2;" : "=h"(a.bits) : "h"(a.bits), "h"(b.bits));       \
        return a;                                                                                \
    }
#else
#define BRAIN_OP(Name, instruction) \
    INLINE bf16 Name(bf16 a, bf16 b) { return narrow<bf16>(op::Name(widen(a), widen(b))); }
#endif

BRAIN_OP(Add, "add")
BRAIN_OP(Sub, "sub")
BRAIN_OP(Mul, "mul")

}  // namespace brain

// The ways to combine many elements, for reductions, scans and scatters.
namespace fold {

template <class T> INLINE T larger(T a, T b) { return op::Max(a, b); }
template <class T> INLINE T smaller(T a, T b) { return op::Min(a, b); }
#if __CUDA_ARCH__ >= 800
// One instruction for the three of `op::Max`, in the first pass of every softmax.
INLINE f32 larger(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
}
INLINE f32 smaller(f32 a, f32 b) {
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
}
#endif

#define FOLD(Name, start, combined)                                       \
    struct Name {                                                         \
        template <class T> static INLINE T identity() { return start; }   \
        template <class T> static INLINE T apply(T a, T b) { return combined; } \
    };

FOLD(Sum, cast<T>(0), op::Add(a, b))
FOLD(Prod, cast<T>(1), op::Mul(a, b))
FOLD(Max, lowest<T>(), larger(a, b))
FOLD(Min, highest<T>(), smaller(a, b))
FOLD(LogAddExp, lowest<T>(), op::LogAddExp(a, b))
FOLD(Assign, cast<T>(0), b)
typedef Sum Add;
typedef Prod Mul;

}  // namespace fold
