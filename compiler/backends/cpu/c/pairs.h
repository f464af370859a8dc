/* For routines that are built twice. With HAS_PAIRS their matmuls multiply pairs of bfloat16. */
#include "kernels.h"

#define EACH(j, count) _Pragma("omp simd") for (int j = 0; j < (count); j++)
#ifndef HAS_PAIRS
#define HAS_PAIRS 0
#endif
#define MULTIPLY (HAS_PAIRS ? multiply_pairs : multiply)
/* The steps that a matmul takes over so many elements. */
#define DEPTH(count) (HAS_PAIRS ? ((count) + 1) / 2 : (count))

INLINE float pair_of(float low, float high) { return float_of(to_bfloat(low) | to_bfloat(high) << 16); }

/* A matrix as the operand of a matmul that sums down its columns. `room` may be the matrix itself. */
static const float *paired_rows(float *room, const float *matrix, long rows, int columns, long step) {
    if (!HAS_PAIRS) return matrix;
    float *to = room;
    for (; rows > 1; rows -= 2, matrix += 2 * step, to += step) EACH(j, columns) to[j] = pair_of(matrix[j], matrix[step + j]);
    if (rows) EACH(j, columns) to[j] = pair_of(matrix[j], 0);
    return room;
}

/* The same for a sum along its rows. */
static const float *paired_columns(float *room, const float *matrix, long rows, int columns, long step) {
    if (!HAS_PAIRS) return matrix;
    for (float *to = room; rows > 0; rows--, matrix += step, to += step) {
        EACH(j, columns / 2) to[j] = pair_of(matrix[2 * j], matrix[2 * j + 1]);
        if (columns % 2) to[columns / 2] = pair_of(matrix[columns - 1], 0);
    }
    return room;
}
