/* Compilers leave a copy that reads across rows as scalar code; this one moves square blocks. */
#include "kernels.h"

typedef uint32_t Four __attribute__((vector_size(16), aligned(4)));
typedef uint32_t Line __attribute__((vector_size(64), aligned(4)));
/* The elements in a cache line. */
#define LINE 16
/* So many columns are done for all rows before the next ones. */
#define STRIP 128

#define ZIP_FOURS(a, b, i) SHUFFLE(Four, a, b, ZIP(i, 4))
#define ZIP_LINES(a, b, i) SHUFFLE(Line, a, b, ZIP(i, 16), ZIP(i + 2, 16), ZIP(i + 4, 16), ZIP(i + 6, 16))
#define EACH(count) _Pragma("GCC unroll 16") for (int r = 0; r < count; r++)

/* Interleaving the two halves of a block's rows, log2(size) times over, transposes it. The last
   block of a row or a column overlaps the one before it. */
#define MOVE_BLOCKS(Type, size, zip) \
    for (long top = 0; top < rows; top += size) \
        for (long left = 0; left < width; left += size) { \
            const long i = smaller(top, rows - size), j = smaller(left, width - size); \
            Type block[size], next[size]; \
            EACH(size) block[r] = *(const Type *)(from[j + r] + i); \
            _Pragma("GCC unroll 4") for (int done = 1; done < size; done *= 2) { \
                EACH(size / 2) next[2 * r] = zip(block[r], block[r + size / 2], 0); \
                EACH(size / 2) next[2 * r + 1] = zip(block[r], block[r + size / 2], size / 2); \
                EACH(size) block[r] = next[r]; \
            } \
            EACH(size) *(Type *)(to + (i + r) * result_step + j) = block[r]; \
        }

void transpose_batch(void *result, long result_step, const void *source, long source_step, long rows,
                     long columns, long count, long matrix_step) {
    const uint32_t *from[STRIP + LINE], *matrix = source;
    uint32_t *to = result;
    for (long rest = columns * count, column = 0, width; rest > 0; rest -= width, to += width) {
        width = rest < STRIP + LINE ? rest : STRIP;
        for (long j = 0; j < width; j++) {
            from[j] = matrix + column * source_step;
            if (++column == columns) column = 0, matrix += matrix_step;
        }
        if (WIDTH == LINE && smaller(rows, width) >= LINE) {
            MOVE_BLOCKS(Line, LINE, ZIP_LINES)
        } else if (smaller(rows, width) >= 4) {
            MOVE_BLOCKS(Four, 4, ZIP_FOURS)
        } else {
            for (long i = 0; i < rows; i++)
                for (long j = 0; j < width; j++) to[i * result_step + j] = from[j][i];
        }
    }
}
