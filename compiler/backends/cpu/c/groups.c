/* Multiplies consecutive groups of rows, each by a matrix of its own. */
#include "pairs.h"

/* A task's rows of the operands, and its part of the group's matrix. */
typedef struct { long group, top, bottom, first, count; } Share;

static Share share_of(const GroupedShape *shape, int task, const int64_t *ends) {
    const long group = task / shape->parts, first = task % shape->parts * shape->part;
    return (Share){group, group ? ends[group - 1] : 0, ends[group], first,
                   smaller(shape->part, shape->width - first)};
}

/* A group has few rows, so they are what is packed, and the matrix is read where it lies. That
   gives the result transposed. */
void grouped_matmul(const GroupedShape *shape, int task, char *const *buffers) {
    const float *rows = (const float *)buffers[0], *matrices = (const float *)buffers[1];
    float *result = (float *)buffers[3], *panels = (float *)buffers[4];
    const long depth = shape->depth, width = shape->width;
    float *product = panels + shape->chunk * depth;
    const Share own = share_of(shape, task, (const int64_t *)buffers[2]);
    if (own.count <= 0) return;
    const long down = shape->is_transposed ? depth : 1, across = shape->is_transposed ? 1 : width;
    const float *matrix = matrices + own.group * depth * width + own.first * down;
    MatmulShape matmul = {line(own.count, down), line(depth, across), 0, LANES, depth * LANES};
    for (long top = own.top; top < own.bottom; top += shape->chunk) {
        const long height = matmul.columns = smaller(shape->chunk, own.bottom - top);
        for (long i = 0; i < height; i += LANES) {
            /* Whatever the scratch held in the spare lanes could be denormal, and so slow. */
            if (height - i < LANES) __builtin_memset(panels + i * depth, 0, sizeof(float[LANES]) * depth);
            transpose(panels + i * depth, LANES, rows + (top + i) * depth, depth, depth, smaller(LANES, height - i));
        }
        MULTIPLY(0, &matmul, matrix, panels, 0, product);
        transpose(result + top * width + own.first, width, product, height, height, own.count);
    }
    for (long i = own.bottom; own.group == shape->groups - 1 && i < shape->rows; i++)
        __builtin_memset(result + i * width + own.first, 0, sizeof(float) * own.count);
}

/* The left operand has `width` columns, and the right one `depth`, in panels over all rows. */
void grouped_weight_gradient(const GroupedShape *shape, int task, char *const *buffers) {
    const float *left = (const float *)buffers[0], *panels = (const float *)buffers[1];
    const Share own = share_of(shape, task, (const int64_t *)buffers[2]);
    if (own.count <= 0) return;
    float *result = (float *)buffers[3] + (own.group * shape->width + own.first) * shape->depth;
    if (own.top == own.bottom) {
        __builtin_memset(result, 0, sizeof(float) * own.count * shape->depth);
        return;
    }
    const long most = HAS_PAIRS ? shape->chunk : shape->rows, width = shape->width;
    float *paired_left = (float *)buffers[4], *paired_panels = paired_left + DEPTH(most) * width;
    for (long top = own.top; top < own.bottom; top += most) {
        const long height = smaller(most, own.bottom - top);
        const MatmulShape matmul = {line(own.count, 1), line(DEPTH(height), width), shape->depth, LANES,
                                    DEPTH(most) * LANES, .accumulates = top > own.top};
        const float *right = panels + top * LANES;
        for (long j = 0; HAS_PAIRS && j < shape->depth; j += LANES)
            paired_rows(paired_panels + j * DEPTH(most), right + j * shape->rows, height, LANES, LANES);
        MULTIPLY(0, &matmul, paired_rows(paired_left, left + top * width + own.first, height, own.count, width),
                 HAS_PAIRS ? paired_panels : right, 0, result);
    }
}
