/* Registers the op `Kernel` with ONNX Runtime, and runs a kernel's tasks on its thread pool.
   The wheels ship no headers, but the C API is an append-only table of functions. */
#include <stddef.h>

#include "kernels.h"

enum {
    CREATE_DOMAIN = 26, DOMAIN_ADD = 27, ADD_DOMAIN = 28, TENSOR_DATA = 51, INT_ATTRIBUTE = 86,
    GET_INPUT = 90, GET_OUTPUT = 91, PARALLEL_FOR = 274,
};
enum { API_VERSION = 17, OP_VERSION = 16, VARIADIC = 2 };

static void *const *api;
/* Every function used here returns a status, which is null on success. */
#define CALL(slot, types, ...) ((void *(*)types)api[slot])(__VA_ARGS__)

typedef struct {
    const Kernel *kernel;
    char **buffers, *scratch;
} Run;

static void run_task(const Run *run, char *scratch, int task) {
    const Pointer *pointer = run->kernel->pointers;
    for (int s = 0; s < run->kernel->stage_count; s++) {
        const Stage *stage = &run->kernel->stages[s];
        char *arguments[stage->pointers];
        for (int i = 0; i < stage->pointers; i++, pointer++) {
            char *base = pointer->buffer < 0 ? scratch : run->buffers[pointer->buffer];
            arguments[i] = base + pointer->start + task * pointer->per_task;
        }
        stage->run(arguments, task, stage->length);
    }
}

typedef struct { Run *run; struct { _Alignas(64) int taken; } *shares; } Team;

/* A worker starts on its own run of tasks, whose data its cache may still hold from the kernel
   before, and then helps the others. No result depends on who ran a task. */
static void work(void *context, size_t worker) {
    const Team *team = context;
    const Kernel *kernel = team->run->kernel;
    char *scratch = team->run->scratch + worker * kernel->scratch_bytes;
    for (int turn = 0; turn < kernel->workers; turn++) {
        const int owner = (worker + turn) % kernel->workers;
        const int first = owner * kernel->tasks / kernel->workers;
        const int end = (owner + 1) * kernel->tasks / kernel->workers;
        int task;
        while ((task = first + __atomic_fetch_add(&team->shares[owner].taken, 1, __ATOMIC_RELAXED)) < end)
            run_task(team->run, scratch, task);
    }
}

static void *compute(void *state, void *context) {
    const Kernel *kernel = state;
    const int count = kernel->inputs + kernel->outputs;
    const int64_t *shape = kernel->shapes;
    char *buffers[count];
    for (int i = 0; i < count; i++) {
        void *value, *status;
        if (i < kernel->inputs) {
            status = CALL(GET_INPUT, (void *, size_t, void **), context, i, &value);
        } else {
            status = CALL(GET_OUTPUT, (void *, size_t, const int64_t *, size_t, void **), context,
                          i - kernel->inputs, shape + 1, shape[0], &value);
            shape += shape[0] + 1;
        }
        if (status || (status = CALL(TENSOR_DATA, (void *, char **), value, &buffers[i]))) return status;
    }
    Run run = {kernel, buffers, buffers[kernel->scratch]};
    if (kernel->workers == 1) {
        for (int task = 0; task < kernel->tasks; task++) run_task(&run, run.scratch, task);
        return NULL;
    }
    Team team = {&run};
    __typeof__(*team.shares) shares[kernel->workers];
    for (int i = 0; i < kernel->workers; i++) shares[i].taken = 0;
    team.shares = shares;
    return CALL(PARALLEL_FOR, (void *, void (*)(void *, size_t), size_t, size_t, void *), context,
                work, kernel->workers, 0, &team);
}

static void *create(const void *op, const void *table, const void *info, const Kernel **kernel) {
    int64_t number = 0;
    void *status = CALL(INT_ATTRIBUTE, (const void *, const char *, int64_t *), info, "number", &number);
    *kernel = kernels[number];
    return status;
}

static const char *name(void) { return "Kernel"; }
static size_t zero(void) { return 0; }
static size_t one(void) { return 1; }
static size_t variadic(void) { return VARIADIC; }

/* An OrtCustomOp. */
static const struct { uint32_t version; void *slots[19]; } op = {OP_VERSION, {
    NULL, name, zero,     /* CreateKernel (see below), GetName, the provider: the CPU */
    zero, one, zero, one, /* input type: any; input count; the same for outputs */
    NULL, zero,           /* KernelCompute (see below), KernelDestroy */
    variadic, variadic,   /* the characteristics of inputs and outputs */
    zero,                 /* the inputs' memory type */
    zero, zero, one, zero, /* least inputs; whether of one type; the same for outputs */
    create, compute,      /* the versions that return a status */
}};

__attribute__((visibility("default"))) void *RegisterCustomOps(void *options, void *const *base) {
    static void *domain;
    api = ((void *const *(*)(uint32_t))base[0])(API_VERSION);
    void *status = NULL;
    if (!domain) {
        status = CALL(CREATE_DOMAIN, (const char *, void **), "poptorch_like.kernels", &domain);
        if (status || (status = CALL(DOMAIN_ADD, (void *, const void *), domain, &op))) return status;
    }
    return CALL(ADD_DOMAIN, (void *, void *), options, domain);
}
