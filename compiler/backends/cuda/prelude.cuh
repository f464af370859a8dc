// What every generated kernel starts with. NVRTC sees no system header.
//
// Kernels use only these of CUDA's built-ins, so that the tests can build them for the host too:
// threadIdx.x, blockIdx.x, static __shared__ arrays, __syncthreads, __shfl_sync, __shfl_xor_sync,
// __ballot_sync, __ffs, __uint_as_float, __float_as_uint, and the functions of <math.h>.

#define INLINE static __device__ __forceinline__

#ifdef __CUDACC__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;

// A pointer from a table would otherwise be taken for a generic one, which is slower to follow.
template <class T> INLINE T *global(char *pointer) {
    __builtin_assume(__isGlobal(pointer));
    return (T *)pointer;
}
INLINE float from_half(uint16_t h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
INLINE uint16_t to_half(float x) { uint16_t h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
#else
template <class T> INLINE T *global(char *pointer) { return (T *)pointer; }
INLINE float from_half(uint16_t h) { return __builtin_bit_cast(_Float16, h); }
INLINE uint16_t to_half(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }
#endif

INLINE float from_bfloat(uint16_t h) { return __uint_as_float((uint32_t)h << 16); }
INLINE uint16_t to_bfloat(float x) {
#if __CUDA_ARCH__ >= 800
    uint16_t h;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(x));
    return h;
#else
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// A kernel's one parameter. See `KernelLaunch`.
template <int pointer_count, int size_count> struct Arguments {
    char *pointers[pointer_count];
    int64_t sizes[size_count];
};

// Neighbouring elements, which move in accesses of up to 16 bytes.
template <class T, int count> struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Vector {
    T lanes[count];
};

#define EACH_LANE(count) _Pragma("unroll") for (int j = 0; j < count; j++)

// Positions are never negative, and unsigned division is the quicker.
INLINE int quotient(int x, unsigned divisor) { return x / divisor; }
INLINE int64_t quotient(int64_t x, uint64_t divisor) { return x / divisor; }
INLINE int digit(int x, unsigned divisor, unsigned size) { return x / divisor % size; }
INLINE int64_t digit(int64_t x, uint64_t divisor, uint64_t size) { return x / divisor % size; }
template <class T> INLINE T smaller(T a, T b) { return a < b ? a : b; }

INLINE float pick_float(int condition, float a, float b) { return condition ? a : b; }
INLINE double pick_double(int condition, double a, double b) { return condition ? a : b; }

// Which of `count` sections of the grid has this block, given the first block of each.
INLINE int section_of(int block, const int64_t *starts, int count) {
    int first = 0;
    while (count > 1) {
        const int half = count / 2;
        first += starts[first + half] <= block ? half : 0;
        count -= half;
    }
    return first;
}

// The ways to combine. The extrema propagate NaN.
struct Add { template <class T> INLINE T of(T a, T b) { return a + b; } };
struct Mul { template <class T> INLINE T of(T a, T b) { return a * b; } };
struct Max { template <class T> INLINE T of(T a, T b) { return b > a || b != b ? b : a; } };
struct Min { template <class T> INLINE T of(T a, T b) { return b < a || b != b ? b : a; } };
struct SquaredDeviations;

template <class T> INLINE T *one_for_each_thread() {
    __shared__ T values[256];
    return values;
}

// Combines `x` over the threads that are a multiple of `stride` apart within one run of `run`
// threads, and gives each of them the result. Both are powers of two. The whole block must call it.
template <int stride, int run, class Op, class T> INLINE T combine_threads(T x) {
#pragma unroll
    for (int apart = stride; apart < run && apart < 32; apart *= 2)
        x = Op::of(x, (T)__shfl_xor_sync(~0u, x, apart));
    constexpr int step = stride > 32 ? stride : 32;
    if (run > step) {
        T *const values = one_for_each_thread<T>();
        __syncthreads();
        values[threadIdx.x] = x;
        __syncthreads();
        const int first = threadIdx.x / run * run + threadIdx.x % step;
        x = values[first];
#pragma unroll
        for (int apart = step; apart < run; apart += step) x = Op::of(x, values[first + apart]);
    }
    return x;
}

// One thread's share of a reduction.
template <class Op, class T> struct Reduction {
    T value;
    __device__ void start(T neutral) { value = neutral; }
    __device__ void add(T x) { value = Op::of(value, x); }
    template <int stride, int run> __device__ T total() { return combine_threads<stride, run, Op>(value); }
};

// A thread has few terms, and measures them from its first, so little cancels.
template <class T> struct Reduction<SquaredDeviations, T> {
    T count, first, sum, squares;
    __device__ void start(T) { count = first = sum = squares = 0; }
    __device__ void add(T x) {
        first = count ? first : x;
        const T distance = x - first;
        count += 1, sum += distance, squares += distance * distance;
    }
    template <int stride, int run> __device__ T total() {
        const T offset = count ? sum / count : 0, own = squares - sum * offset;
        // The means of the threads are measured from one term too.
        const T origin = combine_threads<stride, run, Max>(count ? first : -__uint_as_float(0x7f800000));
        const T mean = count ? first - origin + offset : 0;
        const T all = combine_threads<stride, run, Add>(count);
        const T apart = mean - combine_threads<stride, run, Add>(count * mean) / all;
        return combine_threads<stride, run, Add>((own < 0 ? 0 : own) + (count ? count * apart * apart : 0));
    }
};
