/* The same matmul, in which each 32 bits of an operand are two bfloat16 along the depth. */
#include <immintrin.h>

#define multiply multiply_pairs
#define ADD_PRODUCT(sum, vector, x) \
    sum = _mm512_dpbf16_ps(sum, (__m512bh)(vector), (__m512bh)_mm512_set1_ps(x))
#include "multiply.c"
