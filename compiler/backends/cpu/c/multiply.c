/* Multiplies float matrices, in register tiles of up to eight rows by one or two vectors. */
#include "kernels.h"

/* AVX-512 has the registers for sixteen sums, and its bfloat16 instruction needs over twelve. */
#define TILE (WIDTH == 16 ? 8 : 6)
/* A block of rows stays in the second cache, and one panel's block in the first. With AVX-512 the
   second is quick enough for both. */
#define DEPTH_BLOCK (WIDTH == 16 ? 1024 : 5120 / LANES)
#define ROW_BLOCK 96
#define GROUP 8
/* A part that is shared out has at least this many multiplications, and this many columns. */
#define LEAST_PART 131072
#define PART_COLUMNS 64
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
    const float *start; /* What the sums are added to: the result so far, a bias, or nothing. */
    float *result;
    long step, start_step, result_step, lanes;
    int has_runs; /* The left matrix has runs of four elements along the depth. */
    const char *ahead; /* The next panel, which is fetched `pace` bytes at a time meanwhile. */
    long pace;
} Panel;

static long larger(long a, long b) { return a > b ? a : b; }

static void list_offsets(const StridedView *view, long first, long count, long *offsets) {
    long digits[MAX_RANK] = {0}, offset = 0;
    for (int d = 0; first; d++) {
        digits[d] = first % view->dims[d].size;
        first /= view->dims[d].size;
        offset += digits[d] * view->dims[d].step;
    }
    while (count > 0) {
        const long step = view->dims[0].step, run = smaller(count, view->dims[0].size - digits[0]);
        for (long i = 0, next = offset; i < run; i++, next += step) offsets[i] = next;
        offsets += run, count -= run;
        offset -= digits[0] * step, digits[0] = 0;
        for (int d = 1; d < view->rank; d++) {
            offset += view->dims[d].step;
            if (++digits[d] < view->dims[d].size) break;
            offset -= digits[d] * view->dims[d].step, digits[d] = 0;
        }
    }
}

/* For the last panel, which may be part-filled. With a fixed count the loop uses masked moves. */
__attribute__((noinline)) static void store_lanes(const float *sums, long top, int height,
                                                  const Panel *panel) {
    const int lanes = panel->lanes;
    for (long r = top; r < top + height; r++, sums += LANES) {
        float *result = panel->result + r * panel->result_step;
        if (panel->start) {
            const float *start = panel->start + r * panel->start_step;
            _Pragma("omp simd") for (int j = 0; j < LANES; j++) if (j < lanes) result[j] = sums[j] + start[j];
        } else {
            _Pragma("omp simd") for (int j = 0; j < LANES; j++) if (j < lanes) result[j] = sums[j];
        }
    }
}

#define EACH_ROW _Pragma("GCC unroll 8") for (int r = 0; r < height; r++)
#define EACH_SUM EACH_ROW _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++)
/* Without this, compilers mix the unrolled steps and run out of registers. */
#if defined(__x86_64__)
#define IN_ORDER(sum) __asm__ volatile("" : "+v"(sum) :: "memory")
#else
#define IN_ORDER(sum)
#endif
#ifndef ADD_PRODUCT
#define ADD_PRODUCT(sum, a, b) sum += (a) * (b)
#define BROADCAST(x) (x)
#endif
/* Adds the panel's next row into the sums from `base` on. */
#define STEP(base, position) { \
    const Vector first = *(const Vector *)right, last = ((const Vector *)right)[vectors - 1]; \
    const long offset = position; \
    EACH_ROW { \
        const float x = row[r][offset]; \
        ADD_PRODUCT(sums[base + r * vectors], first, BROADCAST(x)); \
        if (vectors == 2) ADD_PRODUCT(sums[base + 2 * r + 1], last, BROADCAST(x)); \
        IN_ORDER(sums[base + r * vectors]); \
        if (vectors == 2) IN_ORDER(sums[base + 2 * r + 1]); \
    } \
    right += step; \
}

#if WIDTH == 16
typedef int32_t Positions __attribute__((vector_size(64)));
typedef uint64_t Two __attribute__((aligned(4), may_alias));
typedef uint64_t Twos __attribute__((vector_size(64)));
#define ZIPPED(a, b, i) SHUFFLE(Positions, a, b, ZIP(i, 16), ZIP(i + 4, 16), ZIP(i + 8, 16), ZIP(i + 12, 16))
#define ALTERNATE(i) i, i + 2, i + 16, i + 18
#define UNZIPPED(a, b, i) SHUFFLE(Positions, a, b, ALTERNATE(i), ALTERNATE(i + 4), ALTERNATE(i + 8), ALTERNATE(i + 12))

/* A tile of one vector needs a load for each multiplication, and would wait for those. With two rows
   of the panel interleaved, one load of two neighbours in the left matrix feeds two multiplications.
   This fills both sets of sums, and returns the first step that is left over. */
INLINE const long *two_steps_at_once(const int height, const float **row, const long *k, const long *end,
                                     const float *right, long step, Vector *sums) {
    for (; k + 4 <= end; k += 4) {
        const long at = *k;
        _Pragma("GCC unroll 2") for (int i = 0; i < 4; i += 2, right += 2 * step) {
            const Vector upper = *(const Vector *)right, lower = *(const Vector *)(right + step);
            const Vector first = ZIPPED(upper, lower, 0), last = ZIPPED(upper, lower, 2);
            EACH_ROW {
                const Vector x = (Vector)((Twos){0} + *(const Two *)(row[r] + at + i));
                ADD_PRODUCT(sums[r], first, x);
                ADD_PRODUCT(sums[height + r], last, x);
                IN_ORDER(sums[r]);
                IN_ORDER(sums[height + r]);
            }
        }
    }
    EACH_ROW {
        const Vector first = sums[r], last = sums[height + r];
        sums[r] = UNZIPPED(first, last, 0), sums[height + r] = UNZIPPED(first, last, 1);
    }
    return k;
}
#endif

INLINE void tile(const int height, const int vectors, const Left *left, long top, Panel *panel) {
    /* A small tile alternates between two sets of sums, or it would wait for each addition. */
    const int spare = height * vectors <= TILE ? height * vectors : 0;
    const float *row[TILE], *right = panel->right;
    const long step = panel->step, result_step = panel->result_step, pace = panel->pace;
    const long *k = left->depth, *end = k + left->width;
    const char *ahead = panel->ahead;
    Vector sums[2 * TILE];
    EACH_SUM sums[r * vectors + v] = sums[spare + r * vectors + v] = (Vector){0};
    EACH_ROW {
        row[r] = left->at + left->rows[top + r];
        __builtin_prefetch(panel->result + (top + r) * result_step, 1);
        if (vectors * WIDTH > 16) __builtin_prefetch(panel->result + (top + r) * result_step + 16, 1);
    }
#if WIDTH == 16
    if (vectors == 1 && panel->has_runs) {
        k = two_steps_at_once(height, row, k, end, right, step, sums);
        right += (k - left->depth) * step;
    } else
#endif
    if (panel->has_runs && step == vectors * WIDTH) {
        /* With constant steps the loop is short enough for the processor to decode in time. */
        for (const long *final = end - 4; k <= final; k += 4, ahead += pace) {
            const long step = vectors * WIDTH, at = *k;
            if (vectors == 2) __builtin_prefetch(ahead, 0, 2);
            STEP(0, at) STEP(spare, at + 1) STEP(0, at + 2) STEP(spare, at + 3)
        }
    } else {
        for (const long *final = end - 4; k <= final; k += 4, ahead += pace) {
            if (vectors == 2) __builtin_prefetch(ahead, 0, 2);
            STEP(0, k[0]) STEP(spare, k[1]) STEP(0, k[2]) STEP(spare, k[3])
        }
    }
    for (; k < end; k++) STEP(0, *k)
    if (spare) EACH_SUM sums[r * vectors + v] += sums[spare + r * vectors + v];
    panel->ahead = ahead;
    if (panel->lanes == vectors * WIDTH) {
        const float *start = panel->start;
        float *result = panel->result + top * result_step;
        const long start_step = panel->start_step;
        if (start) EACH_SUM sums[r * vectors + v] += ((const Vector *)(start + (top + r) * start_step))[v];
        EACH_SUM ((Vector *)(result + r * result_step))[v] = sums[r * vectors + v];
        return;
    }
    Vector lines[TILE][2];
    EACH_SUM lines[r][v] = sums[r * vectors + v];
    store_lanes((const float *)lines, top, height, panel);
}

/* Tall tiles keep the multipliers busy, so sixteen rows go as 8 + 8, or else as 6 + 5 + 5. */
static void multiply_block(const Left *left, Panel *panel) {
    for (unsigned top = 0, rest; (rest = left->height - top) > 0;) {
#if TILE == 8
        if (rest >= 8) tile(8, 2, left, top, panel), top += 8;
        else if (rest >= 6) tile(6, 2, left, top, panel), top += 6;
#else
        const unsigned tiles = (rest + TILE - 1) / TILE;
        if (rest > 5 * tiles || rest == 8) tile(6, 2, left, top, panel), top += 6;
        else if (rest > 4 * tiles) tile(5, 2, left, top, panel), top += 5;
#endif
        else if (rest >= 4) tile(4, 2, left, top, panel), top += 4;
        else if (rest >= 2) tile(2, 2, left, top, panel), top += 2;
        else tile(1, 2, left, top, panel), top += 1;
    }
}

/* For a panel that fills no more than one vector. Its second vector may not exist. */
static void multiply_narrow_block(const Left *left, Panel *panel) {
    for (unsigned top = 0, rest; (rest = left->height - top) > 0;) {
        if (rest >= TILE && rest != TILE + 2) tile(TILE, 1, left, top, panel), top += TILE;
        else if (rest >= 4) tile(4, 1, left, top, panel), top += 4;
        else tile(1, 1, left, top, panel), top += 1;
    }
}

/* A transposed matrix has each step of a tile on another cache line, and those collide. The copy
   has each group of eight rows in one run. */
static void gather_columns(Left *left, float *copy) {
    const long width = left->width, whole = left->height / GROUP * GROUP;
    for (long k = 0; k < width; k++) {
        const float *from = left->at + left->rows[0] + left->depth[k];
        /* The processor does not foresee steps this long. */
        const float *ahead = left->at + left->rows[0] + left->depth[smaller(k + 12, width - 1)];
        for (long i = 0; i < whole; i += GROUP) {
            __builtin_prefetch(ahead + i);
            __builtin_memcpy(copy + i * (width + 2) + k * GROUP, from + i, sizeof(float[GROUP]));
        }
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
static Copier *copier_for(const MatmulShape *shape, long columns) {
    const long down = shape->rows.dims[0].step, across = shape->depth.dims[0].step;
    if (shape->rows.rank == 1 && down == 1 && across >= 192 && columns >= 4 * LANES)
        return gather_columns;
    if (shape->depth.rank == 1 && across == 1 && down % 512 == 0 && columns >= 16 * LANES)
        return shape->rows.count > 2 * TILE ? spread_rows : 0;
    return 0;
}

/* The size of nearly equal blocks, a multiple of `unit`. */
static long even_block(long total, long most, long unit) {
    const long blocks = (total + most - 1) / most;
    return (total + blocks * unit - 1) / (blocks * unit) * unit;
}

/* A matmul whose columns are cut into parts of `width`. */
typedef struct {
    const MatmulShape *shape;
    const float *left, *right, *bias;
    float *result;
    long width;
} Work;

/* Up to three rows wait for the right matrix. It arrives soonest if two panels are read at once,
   each from start to end. Returns the first column that is left over. */
INLINE long stream_panels(const int height, const Work *work, long j, long end) {
    const MatmulShape *shape = work->shape;
    const long down = shape->rows.dims[0].step, across = shape->depth.dims[0].step;
    const int vectors = 4;
    for (; j + 2 * LANES <= end; j += 2 * LANES) {
        const float *left = work->left, *right = work->right + j / LANES * shape->panel_step;
        Vector sums[2 * TILE];
        EACH_SUM sums[r * vectors + v] = (Vector){0};
        for (long k = shape->depth.count; k > 0; k--, left += across, right += shape->depth_step)
            EACH_SUM {
                const Vector part = ((const Vector *)(right + v / 2 * shape->panel_step))[v % 2];
                ADD_PRODUCT(sums[r * vectors + v], part, BROADCAST(left[r * down]));
            }
        if (work->bias) EACH_SUM sums[r * vectors + v] += ((const Vector *)(work->bias + j))[v];
        EACH_SUM ((Vector *)(work->result + r * shape->columns + j))[v] = sums[r * vectors + v];
    }
    return j;
}

static void multiply_part(const void *context, int part) {
    const Work *work = context;
    const MatmulShape *shape = work->shape;
    const long rows = shape->rows.count, depth = shape->depth.count;
    const long result_step = larger(shape->result_step, shape->columns);
    long first = part * work->width;
    const long end = smaller(first + work->width, shape->columns);
    if (shape->rows.rank <= 1 && shape->depth.rank <= 1 && !shape->result_step) {
        if (rows == 1) first = stream_panels(1, work, first, end);
        if (rows == 2) first = stream_panels(2, work, first, end);
        if (rows == 3) first = stream_panels(3, work, first, end);
        if (first == end) return;
    }
    const long tall = even_block(rows, ROW_BLOCK, TILE), deep = even_block(depth, DEPTH_BLOCK, 4);
    const float *right = work->right + first / LANES * shape->panel_step;
    Copier *const copier = copier_for(shape, end - first);
    _Alignas(64) float copy[copier ? ROW_BLOCK * COPY_WIDTH : 1];
    Left left;
    Panel panel = {.step = shape->depth_step, .result_step = result_step};
    const int is_in_fours = shape->depth.rank == 1 || shape->depth.dims[0].size % 4 == 0;
    panel.has_runs = shape->depth.dims[0].step == 1 && is_in_fours;
    /* The tiles of a block share the fetching, at most a cache line for four steps. */
    panel.pace = smaller(64, sizeof(float[4][LANES]) * TILE / tall + 1);
    for (long k = 0; k < depth; k += deep)
        for (long i = 0; i < rows; i += tall) {
            left.at = work->left, left.height = smaller(tall, rows - i), left.width = smaller(deep, depth - k);
            list_offsets(&shape->rows, i, left.height, left.rows);
            if (i == 0 || copier) list_offsets(&shape->depth, k, left.width, left.depth);
            if (copier) copier(&left, copy);
            panel.right = right + k * panel.step;
            const float *next_block = i + tall < rows ? panel.right : panel.right + deep * panel.step;
            const int adds = k || shape->accumulates;
            panel.start_step = adds ? result_step : 0;
            for (long j = first; j < end; j += LANES, panel.right += shape->panel_step) {
                panel.result = work->result + i * result_step + j, panel.lanes = smaller(LANES, end - j);
                panel.start = adds ? panel.result : work->bias ? work->bias + j : 0;
                panel.ahead = (const char *)(j + LANES < end ? panel.right + shape->panel_step : next_block);
                (panel.lanes > WIDTH ? multiply_block : multiply_narrow_block)(&left, &panel);
            }
        }
}

void multiply(JobQueue *queue, const MatmulShape *shape, const float *left, const float *right,
              const float *bias, float *result) {
    const long columns = shape->columns;
    Work work = {shape, left, right, bias, result, columns};
    /* Fewer than four rows take as long as four: they wait for the right matrix. */
    const long size = larger(shape->rows.count, 4) * shape->depth.count * columns;
    const long parts = smaller(size / LEAST_PART, columns / PART_COLUMNS);
    if (!queue || parts < 2) return multiply_part(&work, 0);
    const long unit = shape->rows.count < 4 ? 2 * LANES : LANES;
    work.width = even_block(columns, (columns + parts - 1) / parts, unit);
    share(queue, multiply_part, &work, (columns + work.width - 1) / work.width);
}
