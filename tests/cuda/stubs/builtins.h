// CUDA's built-in names, for a build on the host. System headers would slow every build.
#include "kernel.h"

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;
typedef unsigned long size_t;

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __constant__ const
// So the library's uninitialized data is its shared memory.
#define __shared__ static

// Calls a kernel with the parameters that lie packed in a buffer. Braces evaluate in order.
template <class T> const T &next_parameter(const char *&at) { return *(const T *)((at += sizeof(T)) - sizeof(T)); }
template <class Kernel> struct Caller;
template <class... T> struct Caller<void(T...)> {
    static constexpr size_t parameter_bytes = (0 + ... + sizeof(T));
    Caller(void (*kernel)(T...), const T &...values) { kernel(values...); }
    static void call(void (*kernel)(T...), const char *at) { Caller{kernel, next_parameter<T>(at)...}; }
};
#define ENTRY(kernel, most_threads)                                                   \
    static void kernel##_run(const char *at) { Caller<decltype(kernel)>::call(kernel, at); } \
    extern "C" const Entry kernel##_entry = {                                         \
        kernel##_run, Caller<decltype(kernel)>::parameter_bytes, most_threads, __ehdr_start, __bss_start, _end};

#define BUILTIN static inline

// Bits

#define REINTERPRET(name, To, From) BUILTIN To name(From x) { return __builtin_bit_cast(To, x); }
REINTERPRET(__uint_as_float, float, unsigned)
REINTERPRET(__int_as_float, float, int)
REINTERPRET(__float_as_uint, unsigned, float)
REINTERPRET(__float_as_int, int, float)
REINTERPRET(__longlong_as_double, double, long long)
REINTERPRET(__double_as_longlong, long long, double)
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define memcpy __builtin_memcpy
BUILTIN int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
BUILTIN unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }

// Arithmetic

#define UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(sqrt) UNARY(erf) UNARY(erfc)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(nearbyint)
#define BINARY(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
BINARY(pow) BINARY(fmod) BINARY(fmin) BINARY(fmax) BINARY(copysign) BINARY(atan2)
#undef UNARY
#undef BINARY
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define __expf expf
#define __logf logf
BUILTIN float rsqrtf(float x) { return 1 / sqrtf(x); }
BUILTIN double rsqrt(double x) { return 1 / sqrt(x); }
template <class A, class B> BUILTIN auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> BUILTIN auto max(A a, B b) { return b > a || a != a ? b : a; }

// Memory. One thread runs at a time, so every operation is atomic.

template <class T> BUILTIN T __ldg(const T *at) { return *at; }
template <class T> BUILTIN T __ldcg(const T *at) { return *at; }
BUILTIN void __threadfence() {}
#define ATOMIC(name, result) template <class T, class U> BUILTIN T name(T *at, U x) { T old = *at; return *at = result, old; }
ATOMIC(atomicAdd, old + x)
ATOMIC(atomicOr, old | x)
ATOMIC(atomicMin, min(old, x))
ATOMIC(atomicMax, max(old, x))
ATOMIC(atomicExch, x)
ATOMIC(atomicInc, old >= x ? 0 : old + 1)
#undef ATOMIC
template <class T> BUILTIN T atomicCAS(T *at, T expected, T x) { return atomicExch(at, *at == expected ? x : *at); }

// Warps

BUILTIN int own_lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

// `source` counts from the start of the lane's own part of the warp. Outside it, a lane keeps its value.
template <class T> BUILTIN T shuffled(unsigned mask, T x, int source, int width) {
    unsigned long bits = 0;
    memcpy(&bits, &x, sizeof x);
    const unsigned long *all = warp_exchange(mask, bits);
    if (source >= 0 && source < width) memcpy(&x, &all[own_lane() / width * width + source], sizeof x);
    return x;
}
#define SHUFFLE(name, source) \
    template <class T> BUILTIN T name(unsigned mask, T x, int n, int width = 32) { return shuffled(mask, x, source, width); }
SHUFFLE(__shfl_sync, n % width)
SHUFFLE(__shfl_xor_sync, (own_lane() % width) ^ n)
SHUFFLE(__shfl_up_sync, own_lane() % width - n)
SHUFFLE(__shfl_down_sync, own_lane() % width + n)
#undef SHUFFLE

BUILTIN unsigned lanes_with(unsigned mask, const unsigned long *all, unsigned long value) {
    unsigned lanes = 0;
    for (int i = 0; i < 32; i++) lanes |= unsigned(all[i] == value) << i;
    return lanes & mask;
}
BUILTIN void __syncwarp(unsigned mask = ~0u) { warp_exchange(mask, 0); }
BUILTIN unsigned __match_any_sync(unsigned mask, unsigned long x) { return lanes_with(mask, warp_exchange(mask, x), x); }
BUILTIN unsigned __ballot_sync(unsigned mask, bool x) { return lanes_with(mask, warp_exchange(mask, x), 1); }
BUILTIN bool __any_sync(unsigned mask, bool x) { return __ballot_sync(mask, x); }
BUILTIN bool __all_sync(unsigned mask, bool x) { return __ballot_sync(mask, x) == mask; }
