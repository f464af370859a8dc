/* Attention and its gradient, a block of queries at a time, so that only that block's scores exist.
   Each block leaves out the keys before the first and after the last that its mask shows. */
#include "pairs.h"

#define MOST_ROWS 96
#define INFINITY __builtin_inff()
/* Pairs would round an operand that was scaled, so there the scores and their gradient are. */
#define OPERAND_SCALE(shape) (HAS_PAIRS ? 1 : (shape)->scale)
#define SCORE_SCALE(shape) (HAS_PAIRS ? (shape)->scale : 1)

enum { QUERY, KEY, VALUE, MASK, RNG_OFFSET, RNG_MASK, GRAD };

/* Some queries of one head, and the keys that they may see. */
typedef struct {
    const AttentionShape *shape;
    char *const *buffers;
    long batch, head, turn, top, rows;
    long first, count, width; /* The width is the count of keys, rounded up to whole panels. */
    long pitch;               /* Between the rows of the scores. */
    float *feature_pairs, *score_pairs; /* Room to pair the operands of one matmul. */
} Block;

static long rounded(long size, long unit) { return (size + unit - 1) / unit * unit; }

static long offset_of(const Rows *rows, long batch, long head, long row) {
    return rows->start + batch * rows->batch + head * rows->head + row * rows->row;
}

/* Results lie as [batch, sequence, heads, features], which is how a model goes on to read them. */
static float *result_at(char *buffer, long batch, long length, long row, long heads, long head, long features) {
    return (float *)buffer + ((batch * length + row) * heads + head) * features;
}

static float *take(float **scratch, long count) {
    float *part = *scratch;
    *scratch += rounded(count, 16);
    return part;
}

/* A task has consecutive heads, and of each the blocks that fall to its turn. */
static Block start_task(const AttentionShape *shape, int task, char *const *buffers, float **scratch) {
    const long part = task / shape->turns, head = part % shape->parts * (shape->heads / shape->parts);
    /* With an odd number of cache lines, the rows do not collide in the cache. */
    const long pitch = rounded(shape->keys, 32) + 16;
    Block block = {shape, buffers, part / shape->parts, head, task % shape->turns, .pitch = pitch};
    if (HAS_PAIRS) {
        block.feature_pairs = take(scratch, MOST_ROWS * (shape->features + shape->value_features));
        block.score_pairs = take(scratch, MOST_ROWS * pitch);
    }
    return block;
}

static const float *keys_of(const Block *block, int operand, const Rows *rows) {
    const long group = block->head / (block->shape->heads / block->shape->groups);
    return (const float *)block->buffers[operand] + offset_of(rows, block->batch, group, 0);
}

/* The keys or the values as the right matrix of a product over their features. */
static float *pack_transposed(const Block *block, int operand, const Rows *rows, long features, float **scratch) {
    const long keys = block->shape->keys;
    const float *source = keys_of(block, operand, rows);
    float *panels = take(scratch, rounded(keys, LANES) * features);
    for (long j = 0; j < keys; j += LANES) {
        float *panel = panels + j * features;
        if (keys - j < LANES) __builtin_memset(panel, 0, sizeof(float[LANES]) * features);
        transpose(panel, LANES, source + j * rows->row, rows->row, features, smaller(LANES, keys - j));
        paired_rows(panel, panel, features, LANES, LANES);
    }
    return panels;
}

/* The same, times a factor, for a product over the keys. */
static float *pack(const Block *block, int operand, const Rows *rows, long features, float factor, float **scratch) {
    const long keys = block->shape->keys;
    const float *source = keys_of(block, operand, rows);
    float *panels = take(scratch, keys * rounded(features, LANES));
    for (long j = 0; j < keys; j++, source += rows->row)
        for (long f = 0; f < features; f += LANES) {
            float *to = panels + f * keys + j * LANES;
            if (features - f >= LANES) {
                EACH(lane, LANES) to[lane] = source[f + lane] * factor;
            } else {
                for (int lane = 0; lane < LANES; lane++) to[lane] = f + lane < features ? source[f + lane] * factor : 0;
            }
        }
    for (long f = 0; f < features; f += LANES) paired_rows(panels + f * keys, panels + f * keys, keys, LANES, LANES);
    return panels;
}

static void copy_rows(const Block *block, int operand, const Rows *rows, long features, float factor, float *copy) {
    const float *source = (const float *)block->buffers[operand] + offset_of(rows, block->batch, block->head, block->top);
    for (long i = 0; i < block->rows; i++, source += rows->row, copy += features)
        EACH(f, features) copy[f] = source[f] * factor;
}

/* Whether the mask hides the panel of keys from `first` on, in its row that starts `at`. */
INLINE int is_hidden(const Block *block, long at, long first) {
    const long count = smaller(LANES, block->shape->keys - first);
    const uint8_t *flags = (const uint8_t *)block->buffers[MASK] + at + first;
    const float *bias = (const float *)block->buffers[MASK] + at + first;
    uint64_t shown = 0, words[LANES / 8];
    if (block->shape->mask_kind == ADDITIVE_MASK) {
        for (int j = 0; j < count; j++) shown |= bias[j] != -INFINITY;
    } else if (count < LANES) {
        for (int j = 0; j < count; j++) shown |= flags[j];
    } else {
        __builtin_memcpy(words, flags, LANES);
        for (int j = 0; j < LANES / 8; j++) shown |= words[j];
    }
    return !shown;
}

/* If the mask hides all keys, one panel is kept, which then gives zeros. */
static void find_keys(Block *block) {
    const AttentionShape *shape = block->shape;
    const long keys = shape->is_causal ? smaller(shape->keys, block->top + block->rows) : shape->keys;
    const long final = (keys - 1) / LANES * LANES, rows = shape->mask.row ? block->rows : 1;
    long first = shape->mask_kind ? final : 0, last = shape->mask_kind ? 0 : final;
    for (long i = 0; shape->mask_kind && i < rows; i++) {
        const long at = offset_of(&shape->mask, block->batch, block->head, block->top + i);
        long low = 0, high = final;
        while (low < first && is_hidden(block, at, low)) low += LANES;
        while (high > last && is_hidden(block, at, high)) high -= LANES;
        first = low, last = high;
    }
    block->first = smaller(first, last);
    block->width = last + LANES - block->first;
    block->count = smaller(block->width, keys - block->first);
}

/* Moves on to the head's next queries. After the last it returns 0, ready for another head. */
static int next_block(Block *block) {
    const AttentionShape *shape = block->shape;
    const int has_diagonal = shape->is_causal || shape->mask.row;
    /* Short blocks follow a diagonal more closely, and tall ones make quicker matmuls. */
    const long most = has_diagonal && shape->keys <= 512 ? MOST_ROWS / 2 : MOST_ROWS;
    const long blocks = (shape->queries + most - 1) / most;
    const long height = rounded((shape->queries + blocks - 1) / blocks, 6);
    block->top = block->rows ? block->top + shape->turns * height : block->turn * height;
    block->rows = block->top < shape->queries ? smaller(height, shape->queries - block->top) : 0;
    if (block->rows) find_keys(block);
    return block->rows;
}

/* [rows, features] times what `pack_transposed` made, into scores. */
static void times_transposed(const Block *block, const float *left, const float *panels, long features, float *scores) {
    const MatmulShape shape = {line(block->rows, features), line(DEPTH(features), 1), block->width, LANES,
                               features * LANES, block->pitch};
    left = paired_columns(block->feature_pairs, left, block->rows, features, features);
    MULTIPLY(0, &shape, left, panels + block->first * features, 0, scores);
}

/* Scores times what `pack` made, into the block's rows of a result. */
static void times_packed(const Block *block, const float *scores, const float *panels, long features, float *result) {
    const MatmulShape shape = {line(block->rows, block->pitch), line(DEPTH(block->count), 1), features, LANES,
                               block->shape->keys * LANES, block->shape->heads * features};
    scores = paired_columns(block->score_pairs, scores, block->rows, block->width, block->pitch);
    MULTIPLY(0, &shape, scores, panels + DEPTH(block->first) * LANES, 0, result);
}

/* Adds the transpose of [rows, features] times scores to `total`, which has a row for each feature. */
static void add_product(const Block *block, const float *left, long features, const float *scores, float *total) {
    const MatmulShape shape = {line(features, 1), line(DEPTH(block->rows), features), block->width, block->pitch,
                               LANES, block->pitch, .accumulates = 1};
    left = paired_rows(block->feature_pairs, left, block->rows, features, features);
    scores = paired_rows(block->score_pairs, scores, block->rows, block->width, block->pitch);
    MULTIPLY(0, &shape, left, scores, 0, total + block->first);
}

/* Turns row i of the scores into its softmax, but for the factor that it returns. */
static float exponentiate(const Block *block, long i, float *row) {
    const AttentionShape *shape = block->shape;
    const long at = offset_of(&shape->mask, block->batch, block->head, block->top + i) + block->first;
    const int count = shape->is_causal ? smaller(block->count, block->top + i + 1 - block->first) : block->count;
    const float scale = SCORE_SCALE(shape);
    if (HAS_PAIRS) EACH(j, count) row[j] *= scale;
    if (shape->mask_kind == BOOLEAN_MASK) {
        const uint8_t *flags = (const uint8_t *)block->buffers[MASK] + at;
        EACH(j, count) row[j] += pick_float(flags[j] != 0, 0, -INFINITY);
    } else if (shape->mask_kind == ADDITIVE_MASK) {
        const float *bias = (const float *)block->buffers[MASK] + at;
        EACH(j, count) row[j] += bias[j];
    }
    for (int j = count < 0 ? 0 : count; j < block->width; j++) row[j] = -INFINITY;
    float largest[LANES], most = -INFINITY, total = 0;
    EACH(lane, LANES) largest[lane] = -INFINITY;
    for (int j = 0; j < block->width; j += LANES)
        EACH(lane, LANES) largest[lane] = row[j + lane] > largest[lane] ? row[j + lane] : largest[lane];
    _Pragma("omp simd reduction(max:most)") for (int lane = 0; lane < LANES; lane++)
        most = largest[lane] > most ? largest[lane] : most;
    /* A query that sees no key gives zeros. A NaN is lost to the maximum, but not to the total. */
    most = most == -INFINITY ? 0 : most;
    const int width = block->width;
    _Pragma("omp simd reduction(+:total)") for (int j = 0; j < width; j++) total += row[j] = fast_exp(row[j] - most);
    return total == 0 ? 0 : 1 / total;
}

/* What dropout multiplies row i by. This is the hash of `ops/aten/rng.py`, on the same numbers. */
static void draw_factors(const Block *block, long i, float *factors) {
    const AttentionShape *shape = block->shape;
    const long query = (block->batch * shape->heads + block->head) * shape->queries + block->top + i;
    const uint32_t start = query * shape->keys + block->first + *(const uint32_t *)block->buffers[RNG_OFFSET];
    const uint32_t mask = *(const uint32_t *)block->buffers[RNG_MASK];
    const float kept = shape->kept, factor = 1 / kept;
    const int width = block->width;
    EACH(j, width) {
        uint32_t x = (start + j) * 0x9E3779B9u;
        x = (x ^ (x >> 16) ^ mask) * 0x7FEB352Du;
        x = (x ^ (x >> 15)) * 0x846CA68Bu;
        factors[j] = pick_float((float)(int32_t)(x >> 8) * 0x1p-24f < kept, factor, 0);
    }
}

void attention(const AttentionShape *shape, int task, char *const *buffers) {
    char *const *results = buffers + GRAD;
    const long features = shape->features, wide = shape->value_features;
    float *scratch = (float *)results[1], inverses[MOST_ROWS];
    Block block = start_task(shape, task, buffers, &scratch);
    const float *keys = pack_transposed(&block, KEY, &shape->key, features, &scratch);
    const float *values = pack(&block, VALUE, &shape->value, wide, 1, &scratch);
    float *queries = take(&scratch, MOST_ROWS * features), *factors = take(&scratch, block.pitch);
    float *scores = take(&scratch, MOST_ROWS * block.pitch);
    for (const long end = block.head + shape->heads / shape->parts; block.head < end; block.head++)
        while (next_block(&block)) {
            const int width = block.width;
            copy_rows(&block, QUERY, &shape->query, features, OPERAND_SCALE(shape), queries);
            times_transposed(&block, queries, keys, features, scores);
            for (long i = 0; i < block.rows; i++) {
                float *row = scores + i * block.pitch;
                inverses[i] = exponentiate(&block, i, row);
                if (shape->kept == 1) continue;
                draw_factors(&block, i, factors);
                EACH(j, width) row[j] *= factors[j];
            }
            float *out = result_at(results[0], block.batch, shape->queries, block.top, shape->heads, block.head, wide);
            times_packed(&block, scores, values, wide, out);
            for (long i = 0; i < block.rows; i++, out += shape->heads * wide) EACH(f, wide) out[f] *= inverses[i];
        }
}

/* Afterwards `weights` has the softmax after dropout, and `grad` the gradient of the scores. */
static void differentiate(const Block *block, long i, float *weights, float *grad, float *factors) {
    const float inverse = exponentiate(block, i, weights), scale = SCORE_SCALE(block->shape);
    const int width = block->width;
    float mean = 0;
    if (block->shape->kept != 1) draw_factors(block, i, factors);
    _Pragma("omp simd reduction(+:mean)") for (int j = 0; j < width; j++) mean += weights[j] * (grad[j] * factors[j]);
    mean *= inverse;
    EACH(j, width) {
        const float weight = weights[j] * inverse;
        grad[j] = weight * (grad[j] * factors[j] - mean) * scale;
        weights[j] = weight * factors[j];
    }
}

/* The scores are computed again. The gradients of the keys and values have one head for each task. */
void attention_gradient(const AttentionShape *shape, int task, char *const *buffers) {
    char *const *results = buffers + GRAD + 1;
    const long features = shape->features, wide = shape->value_features;
    float *scratch = (float *)results[3];
    Block block = start_task(shape, task, buffers, &scratch);
    const float *keys = pack_transposed(&block, KEY, &shape->key, features, &scratch);
    const float *values = pack_transposed(&block, VALUE, &shape->value, wide, &scratch);
    const float *scaled_keys = pack(&block, KEY, &shape->key, features, OPERAND_SCALE(shape), &scratch);
    float *queries = take(&scratch, MOST_ROWS * features), *grads = take(&scratch, MOST_ROWS * wide);
    float *weights = take(&scratch, MOST_ROWS * block.pitch), *of_scores = take(&scratch, MOST_ROWS * block.pitch);
    float *of_keys = take(&scratch, (features + wide) * block.pitch), *of_values = of_keys + features * block.pitch;
    float *factors = take(&scratch, block.pitch);
    __builtin_memset(of_keys, 0, sizeof(float) * (features + wide) * block.pitch);
    EACH(j, block.pitch) factors[j] = 1;
    for (const long end = block.head + shape->heads / shape->parts; block.head < end; block.head++)
        while (next_block(&block)) {
            copy_rows(&block, QUERY, &shape->query, features, OPERAND_SCALE(shape), queries);
            copy_rows(&block, GRAD, &shape->grad, wide, 1, grads);
            times_transposed(&block, queries, keys, features, weights);
            times_transposed(&block, grads, values, wide, of_scores);
            for (long i = 0; i < block.rows; i++)
                differentiate(&block, i, weights + i * block.pitch, of_scores + i * block.pitch, factors);
            add_product(&block, grads, wide, weights, of_values);
            add_product(&block, queries, features, of_scores, of_keys);
            float *out = result_at(results[0], block.batch, shape->queries, block.top, shape->heads, block.head, features);
            times_packed(&block, of_scores, scaled_keys, features, out);
        }
    const long keys_count = shape->keys, parts = shape->parts * shape->turns, part = task % parts;
    transpose(result_at(results[1], block.batch, keys_count, 0, parts, part, features), parts * features, of_keys,
              block.pitch, keys_count, features);
    transpose(result_at(results[2], block.batch, keys_count, 0, parts, part, wide), parts * wide, of_values,
              block.pitch, keys_count, wide);
}
