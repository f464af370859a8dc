/* An ONNX Runtime custom-op library with one op, test.library::Triple, on four floats.
   The C API is a table of functions that only grows, so their places are enough. */
#include <stddef.h>
#include <stdint.h>

static void *const *api;
#define CALL(slot, ...) ((void *(*)(__VA_ARGS__))api[slot])

static void *create(const void *op, const void *table, const void *info) { return &api; }
static const char *name(const void *op) { return "Triple"; }
static const char *provider(const void *op) { return NULL; }
static int float_type(const void *op, size_t index) { return 1; }
static size_t one(const void *op) { return 1; }
static int required(const void *op, size_t index) { return 0; }
static void destroy(void *kernel) {}

static void compute(void *kernel, void *context) {
    int64_t size = 4;
    void *input, *output;
    float *x, *y;
    CALL(90, void *, size_t, void **)(context, 0, &input);
    CALL(91, void *, size_t, int64_t *, size_t, void **)(context, 0, &size, 1, &output);
    CALL(51, void *, float **)(input, &x);
    CALL(51, void *, float **)(output, &y);
    for (int i = 0; i < size; i++) y[i] = 3 * x[i];
}

static struct {
    uint32_t version;
    void *functions[32];
} op = {8, {create, name, provider, float_type, one, float_type, one, compute, destroy, required,
            required}};

void *RegisterCustomOps(void *options, void *(*const *base)(uint32_t)) {
    void *domain;
    api = base[0](17);
    CALL(26, const char *, void **)("test.library", &domain);
    CALL(27, void *, void *)(domain, &op);
    return CALL(28, void *, void *)(options, domain);
}
