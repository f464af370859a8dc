/* The same attention, for operands that are exact in bfloat16. Its matmuls multiply pairs, so the
   softmax and its gradient are rounded to bfloat16 before them, as in torch's own kernel. */
#define HAS_PAIRS 1
#define attention paired_attention
#define attention_gradient paired_attention_gradient
#include "attention.c"
