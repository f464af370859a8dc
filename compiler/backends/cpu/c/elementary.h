/* Elementary functions without branches or calls, so that loops over them vectorise.
   exp, log, tanh and erf are within 4 units in the last place, and keep NaN and infinity. */
#define INLINE static inline __attribute__((always_inline))

#if defined(__FMA__) || defined(__aarch64__)
#define MADD __builtin_fmaf
#else
#define MADD(a, b, c) ((a) * (b) + (c))
#endif

INLINE uint32_t bits_of(float x) { union { float f; uint32_t u; } v = {x}; return v.u; }
INLINE float float_of(uint32_t u) { union { uint32_t u; float f; } v = {u}; return v.f; }

/* `?:` would let the compiler move work into branches, which it then fails to vectorise. */
INLINE uint32_t pick_bits(int32_t condition, uint32_t a, uint32_t b) {
    uint32_t mask = -(uint32_t)condition;
    return (a & mask) | (b & ~mask);
}
INLINE float pick_float(int32_t condition, float a, float b) {
    return float_of(pick_bits(condition, bits_of(a), bits_of(b)));
}
INLINE double pick_double(int32_t condition, double a, double b) { return condition ? a : b; }

#include "../../../codegen/integers.h"

/* A half travels in 32 bits, so that rounding a float needs no packing of vectors. */
INLINE float from_bfloat(uint32_t h) { return float_of(h << 16); }
INLINE uint32_t to_bfloat(float x) {
    uint32_t u = bits_of(x), rounded = u + 0x7fff + (u >> 16 & 1);
    /* This choice becomes one masked move, and the shift cancels against that of `from_bfloat`. */
    return (x != x ? 0x7fc00000 : rounded) >> 16;
}
INLINE float from_half(uint32_t h) {
    int32_t size = h & 0x7fff;
    /* The largest exponent first becomes a float's largest, which the scaling leaves as it is. */
    float normal = float_of((size << 13) + (224 << 23)) * 0x1p-112f;
    return float_of(bits_of(pick_float(size < 0x400, size * 0x1p-24f, normal)) | (h & 0x8000) << 16);
}
/* The nearest half, as a float. A sum with a number 2^13 times as large loses just the extra bits. */
INLINE float round_to_half(float x) {
    int32_t exponent = bits_of(x) & 0x7f800000, least = 113 << 23, most = 143 << 23;
    exponent = exponent < least ? least : exponent;
    float large = float_of((exponent > most ? most : exponent) + (13 << 23));
    /* What is too large for a half overflows between the two factors. */
    return __builtin_copysignf((__builtin_fabsf(x) + large - large) * 0x1p112f * 0x1p-112f, x);
}
/* For a float that is rounded already. Adding one half leaves a subnormal's units in the low bits. */
INLINE uint32_t to_half(float x) {
    uint32_t u = bits_of(x), small = bits_of(__builtin_fabsf(x) + 0.5f) & 0x3ff;
    return (u >> 16 & 0xc000) | pick_bits(__builtin_fabsf(x) < 0x1p-14f, small, u >> 13 & 0x3fff);
}

/* exp(x) = 2^n * (1 + the result). */
INLINE float reduced_exp(float x, int32_t *n) {
    float shifted = MADD(x, 1.44269504f, 0x1.8p23f), whole = shifted - 0x1.8p23f;
    float r = MADD(whole, -1.42860682e-6f, MADD(whole, -0.693145752f, x));
    float p = MADD(r, 1.0f / 5040, 1.0f / 720);
    p = MADD(MADD(MADD(MADD(p, r, 1.0f / 120), r, 1.0f / 24), r, 1.0f / 6), r, 0.5f);
    *n = bits_of(shifted) - bits_of(0x1.8p23f);
    return MADD(p, r * r, r);
}
INLINE float power_of_two(int32_t n) { return float_of(((uint32_t)n + 127) << 23); }

INLINE float fast_exp(float x) {
    int32_t n, vanishes = x < -104.0f;
    float p = 1 + reduced_exp(pick_float(vanishes, 0, pick_float(x > 89.0f, 89.0f, x)), &n);
    /* Two factors reach the subnormals and infinity. */
    return pick_float(vanishes, 0, p * power_of_two(n >> 1) * power_of_two(n - (n >> 1)));
}
/* For |x| up to 80. */
INLINE float bounded_expm1(float x) {
    int32_t n;
    float p = reduced_exp(x, &n), scale = power_of_two(n);
    return MADD(p, scale, scale - 1);
}
INLINE float at_most(float x, float limit) { return pick_float(x > limit, limit, x); }

INLINE float fast_tanh(float x) {
    float e = bounded_expm1(2 * at_most(__builtin_fabsf(x), 10.0f));
    return __builtin_copysignf(e / (e + 2), x);
}
/* erf(a) = 1 - exp(-a P(a)), with P fitted on [0, 4]. */
INLINE float fast_erf(float x) {
    float a = at_most(__builtin_fabsf(x), 4.0f);
    float p = MADD(MADD(MADD(a, 4.070779048e-5f, -3.809993484e-4f), a, 1.251742162e-3f), a, 2.057233117e-4f);
    p = MADD(MADD(MADD(MADD(p, a, -1.932172193e-2f), a, 0.102814413f), a, 0.6366164964f), a, 1.128379207f);
    return __builtin_copysignf(bounded_expm1(-a * p), x);
}
/* x = 2^n m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)). */
INLINE float fast_log(float x) {
    int32_t tiny = x < 0x1p-126f;
    uint32_t u = bits_of(pick_float(tiny, x * 0x1p23f, x));
    int32_t n = (int32_t)(u - bits_of(0.70710678f)) >> 23;
    float m = float_of(u - ((uint32_t)n << 23)), s = (m - 1) / (m + 1), z = s * s;
    float p = MADD(MADD(MADD(z, 2.0f / 9, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    float whole = n - (-tiny & 23);
    float y = MADD(whole, 0.693145752f, MADD(whole, 1.42860682e-6f, MADD(p * z, s, 2 * s)));
    y = pick_float(x == 0, -__builtin_inff(), pick_float(x < 0, __builtin_nanf(""), y));
    return pick_float(x < __builtin_inff(), y, x);
}
