/* The same groups in bfloat16. The operands of `grouped_matmul` hold pairs, which its depth counts.
   The gradient pairs its own, since a group may start at any row. */
#define HAS_PAIRS 1
#define grouped_matmul paired_grouped_matmul
#define grouped_weight_gradient paired_grouped_weight_gradient
#include "groups.c"
