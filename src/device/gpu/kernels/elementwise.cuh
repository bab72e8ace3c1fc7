/* Loads, stores, casts, and each function of ir/elementwise.h as do_<name>, for every type that it takes. */

template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;

/* ---- Memory ---- */

template <class T> DEVICE auto load(const T *address)
{
    if constexpr (is_half<T>)
        return widen(T{read_only(&address->bits)});
    else if constexpr (is_same<T, bool>)
        return read_only((const u8 *)address) != 0;
    else
        return read_only(address);
}

template <class T, class Value> DEVICE void store(T *address, Value value)
{
    if constexpr (is_half<T>)
        narrow(address, value);
    else
        *address = value;
}

/* ---- Casts ---- */

/* Truncates, and marks an inexact result in its last bit, so that rounding it again to 16 bits gives what
 * rounding `x` once would. */
DEVICE f32 round_to_odd(f64 x)
{
    f32 truncated = __double2float_rz(x);
    return __uint_as_float(__float_as_uint(truncated) | (truncated != x));
}

template <class To, class From> DEVICE auto do_cast(From x)
{
    if constexpr (is_half<To>) {
        /* A bf16 above 16 zero bits is already the f32 of its value. */
        u32 word = narrow_pair<To>(0, is_same<From, f32> || sizeof x <= 2 ? (f32)x : round_to_odd((f64)x));
        return is_same<To, bf16> ? __uint_as_float(word) : widen(f16{(u16)(word >> 16)});
    } else if constexpr (is_float<To> || is_same<To, bool> || !is_float<From>) {
        return (To)x;
    } else {
        if (is_same<To, u64> && x > 0)
            return (To)saturate_unsigned(x);
        return (To)(x != x ? 0 : saturate_signed(x));
    }
}

/* `x` is a From as it is held. */
template <class To, class From, class Held> DEVICE auto do_reinterpret(Held x)
{
    if constexpr (is_half<To>)
        return widen(To{(u16)x});
    else if constexpr (is_half<From>)
        return (To)(narrow_pair<From>(0, x) >> 16);
    else if constexpr (is_same<To, f32>)
        return __uint_as_float(x);
    else if constexpr (is_same<To, f64>)
        return __longlong_as_double(x);
    else if constexpr (is_same<From, f32>)
        return (To)__float_as_uint(x);
    else
        return (To)__double_as_longlong(x);
}

/* ---- Arithmetic ---- */

/* An integer as an unsigned one that C does not promote, so that its arithmetic wraps. A float as it is. */
template <class T> DEVICE auto wrapping(T x)
{
    if constexpr (is_float<T>)
        return x;
    else if constexpr (sizeof x == 8)
        return (u64)x;
    else
        return (u32)x;
}

template <class T> DEVICE bool is_minus_one(T x)
{
    return x < T(0) && x == T(-1);
}

#define UNARY(name, value)                     \
    template <class T> DEVICE T do_##name(T a) \
    {                                          \
        return (T)(value);                     \
    }
#define BINARY(name, value)                         \
    template <class T> DEVICE T do_##name(T a, T b) \
    {                                               \
        return (T)(value);                          \
    }
#define COMPARISON(name, value)                        \
    template <class T> DEVICE bool do_##name(T a, T b) \
    {                                                  \
        return value;                                  \
    }

UNARY(neg, -wrapping(a))
UNARY(sign, a > T(0) ? T(1) : a < T(0) ? T(-1) : a)
UNARY(floor, floor(a))
UNARY(ceil, ceil(a))
UNARY(round, rint(a))
UNARY(sqrt, sqrt(a))
UNARY(exp, exp(a))
UNARY(expm1, expm1(a))
UNARY(log, log(a))
UNARY(log1p, log1p(a))
UNARY(erf, erf(a))
UNARY(sin, sin(a))
UNARY(cos, cos(a))
UNARY(tan, tan(a))
UNARY(asin, asin(a))
UNARY(acos, acos(a))
UNARY(atan, atan(a))
UNARY(sinh, sinh(a))
UNARY(cosh, cosh(a))
UNARY(tanh, tanh(a))
UNARY(asinh, asinh(a))
UNARY(acosh, acosh(a))
UNARY(atanh, atanh(a))

BINARY(add, wrapping(a) + wrapping(b))
BINARY(sub, wrapping(a) - wrapping(b))
BINARY(mul, wrapping(a) * wrapping(b))
BINARY(min, a != a || a < b ? a : b)
BINARY(max, a != a || a > b ? a : b)
BINARY(and, a &b)
BINARY(or, a | b)
BINARY(xor, a ^ b)
BINARY(shift_left, (u64)b < 8 * sizeof a ? wrapping(a) << b : 0)

COMPARISON(equal, a == b)
COMPARISON(less, a < b)
COMPARISON(less_equal, a <= b)

/* As in ir/random.h. */
DEVICE u32 mix_bits(u32 x)
{
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

DEVICE u32 random_bits(u64 counter, u64 key)
{
    u32 low = (u32)counter + (u32)key, high = (u32)(counter >> 32) * 0x9e3779b9u + (u32)(key >> 32);
    return mix_bits(mix_bits(low) ^ high);
}

DEVICE f32 do_random(u64 counter, u64 key)
{
    return (f32)(random_bits(counter, key) >> 8) * 0x1p-24f;
}

template <class T> DEVICE T do_abs(T a)
{
    if constexpr (is_float<T>)
        return fabs(a);
    else
        return a < T(0) ? do_neg(a) : a;
}

template <class T> DEVICE T do_not(T a)
{
    if constexpr (is_same<T, bool>)
        return !a;
    else
        return (T)~a;
}

/* The exponential never overflows, so the smallest results keep their digits. */
template <class T> DEVICE T do_sigmoid(T a)
{
    T small = exp(-fabs(a));
    return (a < 0 ? small : T(1)) / (1 + small);
}

template <class T> DEVICE bool do_is_nan(T a)
{
    return a != a;
}

template <class T> DEVICE T do_div(T a, T b)
{
    if constexpr (is_float<T>)
        return a / b;
    else
        return b == 0 ? T(0) : is_minus_one(b) ? do_neg(a) : T(a / b);
}

template <class T> DEVICE T do_rem(T a, T b)
{
    if constexpr (is_float<T>)
        return fmod(a, b);
    else
        return b == 0 || is_minus_one(b) ? T(0) : T(a % b);
}

/* CUDA's pow() may miss a whole result by a few units in the last place, which a cast to an integer would
 * turn into 1. Such a result is a whole power of repeated square roots that are all whole, and those are
 * exact. */
template <class T> __device__ __noinline__ T mend_power(T base, T exponent, T estimate)
{
    T root = fabs(base), power = 1;
    for (int i = 0; i < 6 && exponent != rint(exponent); i++, exponent *= 2)
        root = sqrt(root);
    if (exponent != rint(exponent) || exponent < 0 || exponent > 64 || root != rint(root))
        return estimate;
    for (int i = 0; i < (int)exponent; i++)
        power *= root;
    return power == fabs(rint(estimate)) ? rint(estimate) : estimate;
}

template <class T> DEVICE T do_pow(T base, T exponent)
{
    if constexpr (is_float<T>) {
        T estimate = pow(base, exponent), miss = fabs(estimate - rint(estimate));
        constexpr T few_units = sizeof(T) == 4 ? 0x1p-20 : 0x1p-49;
        return miss != 0 && miss < few_units * fabs(estimate) ? mend_power(base, exponent, estimate)
                                                              : estimate;
    } else {
        if (exponent < T(0) && base != 1 && !is_minus_one(base))
            return 0;
        T power = 1;
        for (auto bits = wrapping(exponent); bits; bits >>= 1, base = do_mul(base, base))
            if (bits & 1)
                power = do_mul(power, base);
        return power;
    }
}

template <class T> DEVICE T do_shift_right(T a, T b)
{
    constexpr u64 own_bits = ~0ull >> (64 - 8 * sizeof a);
    return (T)((u64)b < 8 * sizeof a ? wrapping((u64)a & own_bits) >> b : 0);
}

template <class T> DEVICE T do_select(bool condition, T a, T b)
{
    return condition ? a : b;
}
