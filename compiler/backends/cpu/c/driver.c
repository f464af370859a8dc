/* Registers the op `Kernel` with ONNX Runtime, and runs a kernel's tasks on a thread pool.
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

#if defined(__x86_64__)
#define PAUSE() __builtin_ia32_pause()
#else
#define PAUSE()
#endif
/* How often an idle worker looks for a job before it gives its core back. */
#define PATIENCE 10000

typedef struct { int32_t first, end; } __attribute__((aligned(8))) Parts;

struct JobQueue {
    _Alignas(64) Parts open;
    int done;
    Job *job;
    const void *work;
    _Alignas(64) int tasks_taken;
};

typedef struct {
    const Kernel *kernel;
    char **buffers, *scratch;
    const int64_t *sizes;
    int tasks;
    JobQueue *queues; /* One for each worker. */
    _Alignas(64) int tasks_done;
} Run;

static inline int64_t resolved(int64_t number, const int64_t *sizes) {
    return number >= FIRST_SIZE ? sizes[number - FIRST_SIZE] : number;
}

/* The owner takes parts from the front and helpers from the back, so each tends to get the same
   ones in every run. The job is read only after a part is won, when it cannot change. */
static int do_a_part(JobQueue *queue, int is_owner) {
    Parts seen, rest;
    __atomic_load(&queue->open, &seen, __ATOMIC_RELAXED);
    do {
        if (seen.first == seen.end) return 0;
        rest = (Parts){seen.first + is_owner, seen.end - !is_owner};
    } while (!__atomic_compare_exchange(&queue->open, &seen, &rest, 1, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED));
    queue->job(queue->work, is_owner ? seen.first : rest.end);
    __atomic_fetch_add(&queue->done, 1, __ATOMIC_RELEASE);
    return 1;
}

void share(JobQueue *queue, Job *job, const void *work, int parts) {
    queue->job = job, queue->work = work, queue->done = 0;
    __atomic_store(&queue->open, (&(Parts){0, parts}), __ATOMIC_RELEASE);
    while (do_a_part(queue, 1)) {}
    while (__atomic_load_n(&queue->done, __ATOMIC_ACQUIRE) < parts) PAUSE();
}

#define CLEARED_BYTES (1L << 18)
typedef struct { char *start; long bytes; } Span;

static void clear_part(const void *work, int part) {
    const Span *span = work;
    const long offset = part * CLEARED_BYTES;
    __builtin_memset(span->start + offset, 0, smaller(CLEARED_BYTES, span->bytes - offset));
}

void clear(JobQueue *queue, char *start, long bytes) {
    if (queue) share(queue, clear_part, &(Span){start, bytes}, (bytes + CLEARED_BYTES - 1) / CLEARED_BYTES);
    else __builtin_memset(start, 0, bytes);
}

static void help(Run *run) {
    const Kernel *kernel = run->kernel;
    for (int waited = 0; waited < PATIENCE; waited++) {
        if (__atomic_load_n(&run->tasks_done, __ATOMIC_RELAXED) == run->tasks) return;
        for (int i = 0; i < kernel->workers; i++)
            while (do_a_part(&run->queues[i], 0)) waited = 0;
        PAUSE();
    }
}

/* A loop nest, with the memory that it works on. */
typedef struct {
    const LoopNest *nest;
    const Pointer *pointers;
    char *const *buffers, *scratch;
    const int64_t *sizes;
    int64_t parts, jobs;
} Call;

static void run_nest(const Call *call, int task, JobQueue *queue) {
    const LoopNest *nest = call->nest;
    char *arguments[nest->pointers];
    for (int i = 0; i < nest->pointers; i++) {
        const Pointer *pointer = &call->pointers[i];
        char *base = pointer->buffer < 0 ? call->scratch : call->buffers[pointer->buffer];
        arguments[i] = base + resolved(pointer->start, call->sizes) + task * resolved(pointer->per_task, call->sizes);
    }
    nest->run(arguments, task, resolved(nest->length, call->sizes), call->sizes, queue);
}

/* Workers take runs of parts, since each taking moves the queue to another core's cache. */
static void run_parts(const void *work, int job) {
    const Call *call = work;
    const int end = (job + 1) * call->parts / call->jobs;
    for (int part = job * call->parts / call->jobs; part < end; part++) run_nest(call, part, NULL);
}

static void run_nests(const Run *run, char *const *buffers, char *scratch, int task, JobQueue *queue) {
    const Kernel *kernel = run->kernel;
    Call call = {kernel->nests, kernel->pointers, buffers, scratch, run->sizes};
    for (; call.nest < kernel->nests + kernel->nest_count; call.pointers += call.nest++->pointers) {
        if (call.nest->parts == 1) {
            run_nest(&call, task, queue);
            continue;
        }
        call.parts = resolved(call.nest->parts, run->sizes), call.jobs = smaller(call.parts, kernel->workers);
        share(queue, run_parts, &call, call.jobs);
    }
}

static void run_task(const Run *run, char *scratch, int task, JobQueue *queue) {
    const Kernel *kernel = run->kernel;
    const int64_t steps = resolved(kernel->steps, run->sizes);
    if (steps == 1) return run_nests(run, run->buffers, scratch, task, queue);
    char *buffers[kernel->inputs + kernel->outputs];
    __builtin_memcpy(buffers, run->buffers, sizeof buffers);
    for (int64_t done = 0; done < steps; done++) {
        const int64_t left = steps - 1 - done, step = kernel->is_reversed ? left : done;
        for (int i = 0; i < kernel->sequence_count; i++) {
            const Sequence *x = &kernel->sequences[i];
            buffers[x->buffer] = run->buffers[x->buffer] + step * resolved(x->entry_bytes, run->sizes);
        }
        for (int i = 0; i < kernel->carried_count; i++) {
            const Carried *x = &kernel->carried[i];
            if (done) buffers[x->input] = buffers[x->output];
            buffers[x->output] = run->buffers[left % 2 ? x->spare : x->output];
        }
        run_nests(run, buffers, scratch, task, queue);
    }
}

/* A worker starts on its own run of tasks, whose data its cache may still hold from the kernel
   before. Then it takes the others' tasks, and at last parts of those that they are still on. */
static void work(void *context, size_t worker) {
    Run *run = context;
    const Kernel *kernel = run->kernel;
    const int tasks = run->tasks, owners = tasks < kernel->workers ? tasks : kernel->workers;
    char *scratch = run->scratch + worker * resolved(kernel->scratch_bytes, run->sizes);
    int done = 0;
    for (int i = 0; worker < owners && i < owners; i++) {
        const int owner = (worker + i) % owners, end = (owner + 1) * (int64_t)tasks / owners;
        int task, first = owner * (int64_t)tasks / owners, *taken = &run->queues[owner].tasks_taken;
        for (; (task = first + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < end; done++) {
            JobQueue *queue = task == end - 1 ? &run->queues[worker] : NULL;
            run_task(run, scratch, task, queue);
        }
    }
    __atomic_fetch_add(&run->tasks_done, done, __ATOMIC_RELAXED);
    help(run);
}

#ifdef __ELF__
/* torch has loaded these, unless it was built without OpenMP. Its threads spin for milliseconds
   after each of its operators, so between those, any other pool would get only half of each core. */
extern void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned) __attribute__((weak));
extern int omp_get_thread_num(void) __attribute__((weak));

static void work_in_team(void *context) {
    const int worker = omp_get_thread_num();
    if (worker < ((Run *)context)->kernel->workers) work(context, worker);
}

/* The team has torch's own size: a smaller one would end the spare threads. */
static int ran_on_openmp(Run *run) {
    if (!(run->kernel->uses_openmp && GOMP_parallel)) return 0;
    GOMP_parallel(work_in_team, run, 0, 0);
    return 1;
}
#else
static int ran_on_openmp(Run *run) { return 0; }
#endif

static void *compute(void *state, void *context) {
    const Kernel *kernel = state;
    const int count = kernel->inputs + kernel->outputs;
    const int64_t *shape = kernel->shapes;
    char *buffers[count];
    const int64_t *sizes = NULL;
    for (int i = 0; i < count; i++) {
        void *value, *status;
        if (i < kernel->inputs) {
            status = CALL(GET_INPUT, (void *, size_t, void **), context, i, &value);
        } else {
            int64_t dims[shape[0] + 1];
            for (int d = 0; d < shape[0]; d++)
                dims[d] = resolved(shape[d + 1], sizes);
            status = CALL(GET_OUTPUT, (void *, size_t, const int64_t *, size_t, void **), context,
                          i - kernel->inputs, dims, shape[0], &value);
            shape += shape[0] + 1;
        }
        if (status || (status = CALL(TENSOR_DATA, (void *, char **), value, &buffers[i]))) return status;
        if (i == kernel->inputs - 1) sizes = (const int64_t *)buffers[i];
    }
    Run run = {kernel, buffers, buffers[kernel->scratch], sizes, resolved(kernel->tasks, sizes)};
    if (kernel->workers == 1) {
        for (int task = 0; task < run.tasks; task++) run_task(&run, run.scratch, task, NULL);
        return NULL;
    }
    JobQueue queues[kernel->workers];
    for (int i = 0; i < kernel->workers; i++) queues[i].open = (Parts){0}, queues[i].tasks_taken = 0;
    run.queues = queues;
    if (ran_on_openmp(&run)) return NULL;
    return CALL(PARALLEL_FOR, (void *, void (*)(void *, size_t), size_t, size_t, void *), context,
                work, kernel->workers, 0, &run);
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
