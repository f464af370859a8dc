/* The op `Kernel` for this machine's ONNX Runtime. Each run starts GUEST, an emulated process that
   has the real kernels, and serves it the tensors that it asks for. */
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "wire.h"

static void *const *api;
#define CALL(slot, ...) ((void *(*)())api[slot])(__VA_ARGS__)
static const int ITEM_BYTES[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2};

static Buffer buffer_of(void *value) {
    Buffer buffer;
    void *info;
    int type;
    CALL(TYPE_AND_SHAPE, value, &info), CALL(ELEMENT_TYPE, info, &type);
    CALL(ELEMENT_COUNT, info, &buffer.bytes), CALL(TENSOR_DATA, value, &buffer.data);
    buffer.bytes *= ITEM_BYTES[type];
    return buffer;
}

static void *compute(void *number, void *context) {
    int ends[2], guest, status, count = 0;
    posix_spawn_file_actions_t actions;
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
    posix_spawn_file_actions_init(&actions), posix_spawn_file_actions_adddup2(&actions, ends[1], 0);
    posix_spawnp(&guest, "sh", &actions, NULL, (char *[]){"sh", "-c", GUEST, NULL}, __environ);
    close(ends[1]), put(ends[0], &number, 8);
    Buffer outputs[MAX_TENSORS];
    for (Request request; get(ends[0], &request, sizeof request) && request.index >= 0;) {
        void *value;
        if (request.rank < 0) CALL(GET_INPUT, context, request.index, &value);
        else CALL(GET_OUTPUT, context, request.index, request.dims, request.rank, &value);
        const Buffer buffer = buffer_of(value);
        put(ends[0], &buffer.bytes, 8), put(ends[0], buffer.data, buffer.bytes);
        if (request.rank >= 0) outputs[count++] = buffer;
    }
    for (int i = 0; i < count; i++) get(ends[0], outputs[i].data, outputs[i].bytes);
    close(ends[0]), waitpid(guest, &status, 0);
    return status ? CALL(CREATE_STATUS, 1, "The emulated kernel has failed.") : NULL;
}

static void *create(void *op, void *table, void *info, int64_t *number) {
    return CALL(INT_ATTRIBUTE, info, "number", number);
}

static const char *name(void) { return "Kernel"; }
static size_t zero(void) { return 0; }
static size_t one(void) { return 1; }
static size_t two(void) { return 2; }
static const CustomOp op = {16, {
    NULL, name, zero, zero, one, zero, one, NULL, zero, two, two, zero, zero, zero, one, zero,
    [CREATE] = create, [COMPUTE] = compute,
}};

void *RegisterCustomOps(void *options, void *const *base) {
    void *domain;
    api = ((void *const *(*)(uint32_t))base[0])(17);
    CALL(CREATE_DOMAIN, "poptorch_like.kernels", &domain), CALL(DOMAIN_ADD, domain, &op);
    return CALL(ADD_DOMAIN, options, domain);
}
