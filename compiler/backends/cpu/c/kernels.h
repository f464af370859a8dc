/* What generated stages, the driver and the matrix product share. */
#include <stdint.h>

#include "elementary.h"

/* A stage's argument: bytes from the start of an input or output, or of scratch if -1. */
typedef struct { int buffer; int64_t start, per_task; } Pointer;

/* Where a worker posts a job in parts, so that idle workers can take some. */
typedef struct Desk Desk;
typedef void Job(const void *work, int part);

/* Returns once each part is done. No result may depend on who does a part. */
void share(Desk *desk, Job *job, const void *work, int parts);

typedef struct {
    void (*run)(char *const *pointers, int task, long length, Desk *desk);
    int pointers;
    long length;
} Stage;

typedef struct {
    int inputs, outputs;
    int scratch;             /* which of those it is, counting on from the inputs */
    int stage_count, tasks, workers;
    int64_t scratch_bytes;   /* for each worker */
    const Stage *stages;
    const Pointer *pointers; /* of all stages, in order */
    const int64_t *shapes;   /* of each output: rank, then sizes */
} Kernel;

extern const Kernel *const kernels[];

/* The `count` offsets of a strided view. Its dimensions are listed innermost first. */
#define MAX_WALK 12
typedef struct { long count; int rank; struct { long size, step; } dims[MAX_WALK]; } Walk;

/* Element (i, k) of the left matrix lies at rows[i] + depth[k], so it may be any view, such as
   the patches of a convolution. The right one comes in panels of whole vectors. */
typedef struct { Walk rows, depth; long columns, depth_step, panel_step; } Product;

/* `bias` is added to each row. It and `desk` may be null. */
void multiply(Desk *desk, const Product *shape, const float *left, const float *right,
              const float *bias, float *result);

/* result[i * result_step + j] = source[j * source_step + i], for elements of four bytes. */
void transpose(void *result, long result_step, const void *source, long source_step, long rows,
               long columns);
