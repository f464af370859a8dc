/* The two intrinsics that the kernels use, in plain C, so that any processor can run those kernels. */
typedef float Floats __attribute__((vector_size(64)));
typedef unsigned __m512bh __attribute__((vector_size(64)));

/* No arithmetic may touch the number, whose bits are a pair. */
#define _mm512_set1_ps(x) ((Floats){x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x})

__attribute__((noinline)) static Floats _mm512_dpbf16_ps(Floats sum, __m512bh a, __m512bh b) {
    sum += (Floats)(a & 0xFFFF0000) * (Floats)(b & 0xFFFF0000);
    return sum + (Floats)(a << 16) * (Floats)(b << 16);
}
