/* Runs one kernel of the library that its argument names, in ONNX Runtime's place. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "wire.h"

static const CustomOp *op;
static Buffer outputs[MAX_TENSORS];
static int count;

static Buffer fetched(Request request) {
    Buffer buffer;
    put(0, &request, sizeof request), get(0, &buffer.bytes, 8);
    get(0, buffer.data = malloc(buffer.bytes + 1), buffer.bytes);
    return buffer;
}

static void *input(void *context, size_t index, void **value) {
    *value = fetched((Request){index, -1}).data;
    return NULL;
}

static void *output(void *context, size_t index, const int64_t *dims, size_t rank, void **value) {
    Request request = {index, rank};
    memcpy(request.dims, dims, rank * 8);
    *value = (outputs[count++] = fetched(request)).data;
    return NULL;
}

static void *parallel_for(void *context, void (*work)(void *, size_t), size_t workers, size_t batches, void *run) {
    while (workers--) work(run, workers);
    return NULL;
}

static void *nothing(void) { return NULL; }
static void *data(void *value, void **address) { return *address = value, NULL; }
static void *add(void *domain, const CustomOp *added) { return op = added, NULL; }
static void *attribute(void *info, char *name, int64_t *number) { return get(0, number, 8), NULL; }
static void *const API[] = {
    [CREATE_DOMAIN] = nothing, [DOMAIN_ADD] = add, [ADD_DOMAIN] = nothing, [TENSOR_DATA] = data,
    [INT_ATTRIBUTE] = attribute, [GET_INPUT] = input, [GET_OUTPUT] = output, [PARALLEL_FOR] = parallel_for,
};
static void *const *get_api(uint32_t version) { return API; }

int main(int argc, char **argv) {
    void *kernel, *(*enter)() = dlsym(dlopen(argv[1], RTLD_NOW), "RegisterCustomOps");
    enter(NULL, (void *[]){get_api});
    ((void *(*)())op->slots[CREATE])(op, API, NULL, &kernel);
    ((void *(*)())op->slots[COMPUTE])(kernel, NULL);
    put(0, &(Request){-1}, sizeof(Request));
    for (int i = 0; i < count; i++) put(0, outputs[i].data, outputs[i].bytes);
}
