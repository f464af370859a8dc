/* The same matmul, in which each 32 bits of an operand are two bfloat16 along the depth. */
#include <immintrin.h>

#define multiply multiply_pairs
#define ADD_PRODUCT(sum, a, b) sum = _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#define BROADCAST _mm512_set1_ps
#include "multiply.c"
