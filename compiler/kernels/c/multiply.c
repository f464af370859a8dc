/* The product of float matrices, in register tiles of up to six rows by two vectors. */
#include "kernels.h"

#if defined(__AVX512F__)
#define WIDTH 16
#elif defined(__AVX__)
#define WIDTH 8
#else
#define WIDTH 4
#endif
#define LANES (2 * WIDTH)
#define TILE 6
/* One panel's block stays in the first cache, and a block of rows in the second. */
#define DEPTH_BLOCK (5120 / LANES)
#define ROW_BLOCK (16 * TILE)

typedef float Vector __attribute__((vector_size(4 * WIDTH), aligned(4)));

typedef struct {
    const long *depth_offsets;
    long depth, depth_step, columns;
    int adds;
} Block;

static long smaller(long a, long b) { return a < b ? a : b; }

static void list_offsets(const Walk *walk, long first, long count, long *offsets) {
    long digits[MAX_WALK] = {0}, offset = 0;
    for (int d = 0; d < walk->rank; d++) {
        digits[d] = first % walk->dims[d].size;
        first /= walk->dims[d].size;
        offset += digits[d] * walk->dims[d].step;
    }
    while (count > 0) {
        const long step = walk->dims[0].step, run = smaller(count, walk->dims[0].size - digits[0]);
        for (long i = 0; i < run; i++) offsets[i] = offset + i * step;
        offsets += run, count -= run;
        offset -= digits[0] * step, digits[0] = 0;
        for (int d = 1; d < walk->rank; d++) {
            offset += walk->dims[d].step;
            if (++digits[d] < walk->dims[d].size) break;
            offset -= digits[d] * walk->dims[d].step, digits[d] = 0;
        }
    }
}

#define EACH_ROW _Pragma("GCC unroll 6") for (int r = 0; r < height; r++)

INLINE void tile(const int height, const Block *block, const float *left, const long *rows,
                 const float *right, float *result, long lanes) {
    Vector low[TILE], high[TILE];
    const float *row[TILE];
    EACH_ROW low[r] = high[r] = (Vector){0}, row[r] = left + rows[r];
    const long step = block->depth_step, columns = block->columns;
    const long *k = block->depth_offsets, *end = k + block->depth;
    do {
        const Vector first = *(const Vector *)right, second = *(const Vector *)(right + WIDTH);
        const long offset = *k;
        EACH_ROW {
            const float x = row[r][offset];
            low[r] += first * x, high[r] += second * x;
        }
        right += step;
    } while (++k < end);
    if (lanes == LANES) {
        const int adds = block->adds;
        EACH_ROW {
            Vector *out = (Vector *)(result + r * columns);
            if (adds) low[r] += out[0], high[r] += out[1];
            out[0] = low[r], out[1] = high[r];
        }
        return;
    }
    Vector sums[TILE][2];
    EACH_ROW sums[r][0] = low[r], sums[r][1] = high[r];
    for (int r = 0; r < height; r++, result += columns)
        for (long j = 0; j < lanes; j++)
            result[j] = ((const float *)sums[r])[j] + (block->adds ? result[j] : 0);
}

/* Fewer than four rows cannot keep the multipliers busy, so eight go as 4 + 4. */
static int next_height(long count) {
    if (count >= TILE && count != 8 && count != 9) return TILE;
    return count >= 4 ? 4 : count >= 2 ? 2 : 1;
}

static void panel(const Block *block, const float *left, const long *rows, long count,
                  const float *right, float *result, long lanes) {
    while (count > 0) {
        const int height = next_height(count);
        if (height == 6) tile(6, block, left, rows, right, result, lanes);
        else if (height == 4) tile(4, block, left, rows, right, result, lanes);
        else if (height == 2) tile(2, block, left, rows, right, result, lanes);
        else tile(1, block, left, rows, right, result, lanes);
        count -= height, rows += height, result += height * block->columns;
    }
}

static long even_block(long total, long most) {
    const long blocks = (total + most - 1) / most;
    return (total + blocks - 1) / blocks;
}

void multiply(const Product *shape, const float *left, const float *right, float *result) {
    long rows[ROW_BLOCK], depth[DEPTH_BLOCK];
    const long columns = shape->columns, deep = even_block(shape->depth.count, DEPTH_BLOCK);
    const long tall = (even_block(shape->rows.count, ROW_BLOCK) + TILE - 1) / TILE * TILE;
    for (long k = 0; k < shape->depth.count; k += deep) {
        const Block block = {depth, smaller(deep, shape->depth.count - k), shape->depth_step, columns, k > 0};
        list_offsets(&shape->depth, k, block.depth, depth);
        for (long i = 0; i < shape->rows.count; i += tall) {
            const long count = smaller(tall, shape->rows.count - i);
            list_offsets(&shape->rows, i, count, rows);
            const float *part = right + k * shape->depth_step;
            for (long j = 0; j < columns; j += LANES, part += shape->panel_step)
                panel(&block, left, rows, count, part, result + i * columns + j, smaller(LANES, columns - j));
        }
    }
}
