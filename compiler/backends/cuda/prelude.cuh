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
