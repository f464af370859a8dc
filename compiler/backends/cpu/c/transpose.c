/* Compilers leave a copy that reads across rows as scalar code; this one moves 4 x 4 blocks. */
#include "kernels.h"

typedef uint32_t Four __attribute__((vector_size(16), aligned(4)));

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Four){__VA_ARGS__})
#endif
#define AT(pointer, offset) (*(Four *)((pointer) + (offset)))
/* One cache line of the result. */
#define STRIP 16

void transpose(void *result, long result_step, const void *source, long source_step, long rows,
               long columns) {
    const long whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
    uint32_t *to = result;
    const uint32_t *from = source;
    for (long strip = 0; strip < whole_columns; strip += STRIP)
        for (long i = 0; i < whole_rows; i += 4)
            for (long j = strip; j < strip + STRIP && j < whole_columns; j += 4) {
                const uint32_t *in = from + j * source_step + i;
                uint32_t *out = to + i * result_step + j;
                const Four a = AT(in, 0), b = AT(in, source_step);
                const Four c = AT(in, 2 * source_step), d = AT(in, 3 * source_step);
                const Four ab = SHUFFLE(a, b, 0, 4, 1, 5), ba = SHUFFLE(a, b, 2, 6, 3, 7);
                const Four cd = SHUFFLE(c, d, 0, 4, 1, 5), dc = SHUFFLE(c, d, 2, 6, 3, 7);
                AT(out, 0) = SHUFFLE(ab, cd, 0, 1, 4, 5);
                AT(out, result_step) = SHUFFLE(ab, cd, 2, 3, 6, 7);
                AT(out, 2 * result_step) = SHUFFLE(ba, dc, 0, 1, 4, 5);
                AT(out, 3 * result_step) = SHUFFLE(ba, dc, 2, 3, 6, 7);
            }
    for (long i = whole_columns == columns ? whole_rows : 0; i < rows; i++)
        for (long j = i < whole_rows ? whole_columns : 0; j < columns; j++)
            to[i * result_step + j] = from[j * source_step + i];
}
