/* What the two sides of an emulated kernel share: ONNX Runtime's C API, and their messages. */
#include <stdint.h>
#include <unistd.h>

enum {
    CREATE_STATUS = 0, CREATE_DOMAIN = 26, DOMAIN_ADD = 27, ADD_DOMAIN = 28, TENSOR_DATA = 51,
    ELEMENT_TYPE = 60, ELEMENT_COUNT = 64, TYPE_AND_SHAPE = 65, INT_ATTRIBUTE = 86, GET_INPUT = 90,
    GET_OUTPUT = 91, PARALLEL_FOR = 274,
};
enum { CREATE = 16, COMPUTE = 17, MAX_TENSORS = 4096 };

typedef struct { uint32_t version; void *slots[19]; } CustomOp;
typedef struct { char *data; size_t bytes; } Buffer;
/* Asks for an output, or for an input if `rank` is negative. A negative `index` is the last. */
typedef struct { int64_t index, rank, dims[32]; } Request;

static int get(int socket, void *data, size_t bytes) {
    for (ssize_t done; bytes; data += done, bytes -= done)
        if ((done = read(socket, data, bytes)) <= 0) return 0;
    return 1;
}

static void put(int socket, const void *data, size_t bytes) {
    for (ssize_t done = 0; bytes && done >= 0; data += done, bytes -= done) done = write(socket, data, bytes);
}
