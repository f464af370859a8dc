/* What generated loop nests, the driver and the matmul share. */
#include <stdint.h>

#include "elementary.h"

/* A number in a table that is FIRST_SIZE + i stands for entry i of the kernel's last input, which
   holds the symbolic sizes of this call. */
#define FIRST_SIZE ((int64_t)1 << 62)

/* A loop nest's argument: bytes from the start of an input or output, or of scratch if -1. */
typedef struct { int buffer; int64_t start, per_task; } Pointer;

/* Where a worker posts a job in parts, so that idle workers can take some. */
typedef struct JobQueue JobQueue;
typedef void Job(const void *work, int part);

/* Returns once each part is done. No result may depend on who does a part. */
void share(JobQueue *queue, Job *job, const void *work, int parts);
/* Sets memory to zero, and shares that out unless `queue` is null. */
void clear(JobQueue *queue, char *start, long bytes);

typedef struct {
    void (*run)(char *const *pointers, int task, long length, const int64_t *sizes, JobQueue *queue);
    int pointers;
    int64_t length;
    int64_t parts; /* More than one only in a kernel of one task. Each part runs as a task would. */
} LoopNest;

/* A buffer of which each step of a loop has its own entry. */
typedef struct { int buffer; int64_t entry_bytes; } Sequence;
/* A value that a step hands to the next. Steps write to `output` and to `spare` in turn. */
typedef struct { int input, output, spare; } Carried;

typedef struct {
    int inputs, outputs;
    int scratch;             /* which of those it is, counting on from the inputs */
    int nest_count, workers;
    int64_t tasks;
    int64_t scratch_bytes;   /* for each worker */
    const LoopNest *nests;
    const Pointer *pointers; /* of all nests, in order */
    const int64_t *shapes;   /* of each output: rank, then sizes */
    int64_t steps;           /* how often a task runs the nests: once, unless they are a loop's body */
    int is_reversed;
    int sequence_count;
    const Sequence *sequences;
    int carried_count;
    const Carried *carried;
    int uses_openmp;         /* whether it runs on torch's threads, and not on ONNX Runtime's */
} Kernel;

extern const Kernel *const kernels[];

/* The floats in a vector, and the columns of a panel. */
#if defined(__AVX512F__)
#define WIDTH 16
#elif defined(__AVX__)
#define WIDTH 8
#else
#define WIDTH 4
#endif
#define LANES (2 * WIDTH)

/* The `count` offsets of a strided view. Its dimensions are listed innermost first. */
#define MAX_RANK 12
typedef struct { long count; int rank; struct { long size, step; } dims[MAX_RANK]; } StridedView;

static inline StridedView line(long count, long step) { return (StridedView){count, 1, {{count, step}}}; }
static inline long smaller(long a, long b) { return a < b ? a : b; }

/* Element (i, k) of the left matrix lies at rows[i] + depth[k], so it may be any view, such as
   the patches of a convolution. The right one comes in panels of whole vectors. */
typedef struct {
    StridedView rows, depth;
    long columns, depth_step, panel_step;
    long result_step; /* Between the result's rows, if that is more than `columns`. */
    int accumulates;  /* Whether the product is added to what the result holds. */
} MatmulShape;

/* `bias` is added to each row. It and `queue` may be null. */
void multiply(JobQueue *queue, const MatmulShape *shape, const float *left, const float *right,
              const float *bias, float *result);

/* `groups` of `rows` rows, each with a matrix that is cut into `parts` of `part` along its `width`.
   The buffers are both operands, the row at which each group ends, the result, and the scratch. */
typedef struct { long groups, parts, rows, depth, width, part, chunk, is_transposed; } GroupedShape;
void grouped_matmul(const GroupedShape *shape, int task, char *const *buffers);
void grouped_weight_gradient(const GroupedShape *shape, int task, char *const *buffers);
/* The same with `multiply_pairs`. */
void paired_grouped_matmul(const GroupedShape *shape, int task, char *const *buffers);
void paired_grouped_weight_gradient(const GroupedShape *shape, int task, char *const *buffers);

/* Where the rows of a tensor of [batch, heads, sequence, features] lie, in elements. */
typedef struct { long start, batch, head, row; } Rows;
/* The keys and values have `groups` heads. The heads of each entry of the batch are cut into
   `parts`, and `turns` tasks take turns at each part's blocks of queries. */
typedef struct {
    long heads, groups, parts, turns, queries, keys, features, value_features;
    enum { NO_MASK, BOOLEAN_MASK, ADDITIVE_MASK } mask_kind;
    int is_causal;
    float scale, kept; /* Dropout keeps this share. */
    Rows query, key, value, mask, grad;
} AttentionShape;
/* The buffers are the query, key, value and mask, the two words of dropout's key, for the gradient
   that of the result, then the results, and the scratch. */
void attention(const AttentionShape *shape, int task, char *const *buffers);
void attention_gradient(const AttentionShape *shape, int task, char *const *buffers);
/* The same with `multiply_pairs`. */
void paired_attention(const AttentionShape *shape, int task, char *const *buffers);
void paired_attention_gradient(const AttentionShape *shape, int task, char *const *buffers);

/* Picks from the elements of two vectors. `Type` is an integer vector of their size. */
#ifdef __clang__
#define SHUFFLE(Type, ...) __builtin_shufflevector(__VA_ARGS__)
#else
#define SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, (Type){__VA_ARGS__})
#endif
#define ZIP(i, size) i, i + size, i + 1, i + 1 + size

/* The operands hold pairs of bfloat16, and the shape counts pairs. It needs AVX-512 BF16. */
void multiply_pairs(JobQueue *queue, const MatmulShape *shape, const float *left, const float *right,
                    const float *bias, float *result);

/* Transposes `count` matrices, whose elements have four bytes, and lays them side by side:
   result[i * result_step + k * columns + j] = source[k * matrix_step + j * source_step + i]. */
void transpose_batch(void *result, long result_step, const void *source, long source_step, long rows,
                     long columns, long count, long matrix_step);
static inline void transpose(void *result, long result_step, const void *source, long source_step,
                             long rows, long columns) {
    transpose_batch(result, result_step, source, source_step, rows, columns, 1, 0);
}
