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
#define GROUP 8
#define COPY_WIDTH (DEPTH_BLOCK + 16)

typedef float Vector __attribute__((vector_size(4 * WIDTH), aligned(4)));

/* A block of the left matrix, whose element (i, k) is at[rows[i] + depth[k]]. */
typedef struct {
    const float *at;
    long rows[ROW_BLOCK], depth[DEPTH_BLOCK], height, width;
} Left;

typedef void Copier(Left *left, float *copy);

/* What a block is multiplied by, and where that goes. */
typedef struct {
    const float *right;
    float *result;
    long step, columns, lanes;
    int adds;
    int is_dense; /* Its rows are packed, and the left matrix has runs of four along the depth. */
    const char *ahead; /* The next panel, which is fetched `pace` bytes at a time meanwhile. */
    long pace;
} Panel;

static long smaller(long a, long b) { return a < b ? a : b; }

static void list_offsets(const Walk *walk, long first, long count, long *offsets) {
    long digits[MAX_WALK] = {0}, offset = 0;
    for (int d = 0; first; d++) {
        digits[d] = first % walk->dims[d].size;
        first /= walk->dims[d].size;
        offset += digits[d] * walk->dims[d].step;
    }
    while (count > 0) {
        const long step = walk->dims[0].step, run = smaller(count, walk->dims[0].size - digits[0]);
        for (long i = 0, next = offset; i < run; i++, next += step) offsets[i] = next;
        offsets += run, count -= run;
        offset -= digits[0] * step, digits[0] = 0;
        for (int d = 1; d < walk->rank; d++) {
            offset += walk->dims[d].step;
            if (++digits[d] < walk->dims[d].size) break;
            offset -= digits[d] * walk->dims[d].step, digits[d] = 0;
        }
    }
}

/* For the last panel, which may be part-filled. */
__attribute__((noinline)) static void store_lanes(const float *sums, int height, const Panel *panel,
                                                  float *restrict result) {
    const long lanes = panel->lanes;
    for (int r = 0; r < height; r++, result += panel->columns, sums += LANES)
        if (panel->adds) for (long j = 0; j < lanes; j++) result[j] += sums[j];
        else __builtin_memcpy(result, sums, lanes * sizeof(float));
}

#define EACH_ROW _Pragma("GCC unroll 6") for (int r = 0; r < height; r++)
/* Without this, compilers mix the unrolled steps and run out of registers. */
#if defined(__x86_64__)
#define IN_ORDER(a, b) __asm__ volatile("" : "+v"(a), "+v"(b) :: "memory")
#else
#define IN_ORDER(a, b)
#endif
/* Adds the panel's next row into the sums from `base` on. */
#define STEP(base, position) { \
    const Vector first = *(const Vector *)right, second = *(const Vector *)(right + WIDTH); \
    const long offset = position; \
    EACH_ROW { \
        const float x = row[r][offset]; \
        low[base + r] += first * x, high[base + r] += second * x; \
        IN_ORDER(low[base + r], high[base + r]); \
    } \
    right += step; \
}

INLINE void tile(const int height, const Left *left, long top, Panel *panel) {
    /* A low tile takes turns between two sets of sums, or it would wait for each addition. */
    const int spare = 2 * height <= TILE ? height : 0;
    const float *row[TILE], *right = panel->right;
    const long step = panel->step, columns = panel->columns, pace = panel->pace;
    const long *k = left->depth, *end = k + left->width;
    const char *ahead = panel->ahead;
    Vector low[TILE], high[TILE];
    EACH_ROW {
        low[r] = high[r] = low[spare + r] = high[spare + r] = (Vector){0};
        row[r] = left->at + left->rows[top + r];
        __builtin_prefetch(panel->result + (top + r) * columns, 1);
    }
    if (panel->is_dense) {
        /* With constant steps the loop is short enough for the processor to decode in time. */
        for (const long *last = end - 4; k <= last; k += 4, ahead += pace) {
            const long step = LANES, at = *k;
            __builtin_prefetch(ahead, 0, 2);
            STEP(0, at) STEP(spare, at + 1) STEP(0, at + 2) STEP(spare, at + 3)
        }
    } else {
        for (const long *last = end - 4; k <= last; k += 4, ahead += pace) {
            __builtin_prefetch(ahead, 0, 2);
            STEP(0, k[0]) STEP(spare, k[1]) STEP(0, k[2]) STEP(spare, k[3])
        }
    }
    for (; k < end; k++) STEP(0, *k)
    if (spare) EACH_ROW low[r] += low[spare + r], high[r] += high[spare + r];
    panel->ahead = ahead;
    float *result = panel->result + top * columns;
    if (panel->lanes == LANES) {
        const int adds = panel->adds;
        EACH_ROW {
            Vector *out = (Vector *)(result + r * columns);
            if (adds) low[r] += out[0], high[r] += out[1];
            out[0] = low[r], out[1] = high[r];
        }
        return;
    }
    Vector sums[TILE][2];
    EACH_ROW sums[r][0] = low[r], sums[r][1] = high[r];
    store_lanes((const float *)sums, height, panel, result);
}

/* Tiles of five or six rows keep the multipliers busy, so sixteen rows go as 6 + 5 + 5. */
static void multiply_block(const Left *left, Panel *panel) {
    for (unsigned top = 0, rest; (rest = left->height - top) > 0;) {
        const unsigned tiles = (rest + TILE - 1) / TILE;
        if (rest > 5 * tiles || rest == 8) tile(6, left, top, panel), top += 6;
        else if (rest > 4 * tiles) tile(5, left, top, panel), top += 5;
        else if (rest >= 4) tile(4, left, top, panel), top += 4;
        else if (rest >= 2) tile(2, left, top, panel), top += 2;
        else tile(1, left, top, panel), top += 1;
    }
}

/* A transposed matrix has each step of a tile on another cache line, and those collide. The copy
   has each group of eight rows in one run. */
static void gather_columns(Left *left, float *copy) {
    const long width = left->width, whole = left->height / GROUP * GROUP;
    for (long k = 0; k < width; k++) {
        const float *from = left->at + left->rows[0] + left->depth[k];
        for (long i = 0; i < whole; i += GROUP)
            __builtin_memcpy(copy + i * (width + 2) + k * GROUP, from + i, sizeof(float[GROUP]));
        for (long i = whole; i < left->height; i++)
            copy[whole * (width + 2) + k * GROUP + i - whole] = from[i];
        left->depth[k] = k * GROUP;
    }
    for (long i = 0; i < left->height; i++) left->rows[i] = i / GROUP * GROUP * (width + 2) + i % GROUP;
    left->at = copy;
}

/* Rows that lie a power of two apart collide too. */
static void spread_rows(Left *left, float *copy) {
    for (long i = 0; i < left->height; i++) {
        const float *from = left->at + left->rows[i] + left->depth[0];
        left->rows[i] = i * COPY_WIDTH;
        __builtin_memcpy(copy + left->rows[i], from, left->width * sizeof(float));
    }
    for (long k = 0; k < left->width; k++) left->depth[k] = k;
    left->at = copy;
}

/* How to copy each block of the left matrix, if enough panels share the cost. */
static Copier *copier_for(const Product *shape) {
    const long down = shape->rows.dims[0].step, across = shape->depth.dims[0].step;
    if (shape->rows.rank == 1 && down == 1 && across >= 192 && shape->columns >= 4 * LANES)
        return gather_columns;
    if (shape->depth.rank == 1 && across == 1 && down % 512 == 0 && shape->columns >= 16 * LANES)
        return shape->rows.count > 2 * TILE ? spread_rows : 0;
    return 0;
}

/* The size of nearly equal blocks, a multiple of `unit`. */
static long even_block(long total, long most, long unit) {
    const long blocks = (total + most - 1) / most;
    return (total + blocks * unit - 1) / (blocks * unit) * unit;
}

void multiply(const Product *shape, const float *source, const float *right, float *result) {
    const long rows = shape->rows.count, depth = shape->depth.count, columns = shape->columns;
    const long tall = even_block(rows, ROW_BLOCK, TILE), deep = even_block(depth, DEPTH_BLOCK, 4);
    Copier *const copier = copier_for(shape);
    _Alignas(64) float copy[copier ? ROW_BLOCK * COPY_WIDTH : 1];
    Left left;
    Panel panel = {.step = shape->depth_step, .columns = columns};
    const int has_runs = shape->depth.rank == 1 || shape->depth.dims[0].size % 4 == 0;
    panel.is_dense = panel.step == LANES && shape->depth.dims[0].step == 1 && has_runs;
    /* The tiles of a block share the fetching, at most a cache line for four steps. */
    panel.pace = smaller(64, sizeof(float[4][LANES]) * TILE / tall + 1);
    for (long k = 0; k < depth; k += deep)
        for (long i = 0; i < rows; i += tall) {
            left.at = source, left.height = smaller(tall, rows - i), left.width = smaller(deep, depth - k);
            list_offsets(&shape->rows, i, left.height, left.rows);
            if (i == 0 || copier) list_offsets(&shape->depth, k, left.width, left.depth);
            if (copier) copier(&left, copy);
            panel.right = right + k * panel.step, panel.adds = k > 0;
            for (long j = 0; j < columns; j += LANES, panel.right += shape->panel_step) {
                panel.result = result + i * columns + j, panel.lanes = smaller(LANES, columns - j);
                panel.ahead = (const char *)(panel.right + shape->panel_step);
                multiply_block(&left, &panel);
            }
        }
}
