// The CUDA functions that must do more than return 0. Host memory stands in for the device's.
// No kernel runs: the mock only counts what it is asked to do.
#include <stdlib.h>
#include <string.h>

long launches, replays, captures, waits, captured_transfers, captured_waits, foreign_launches;
void *expected_stream;

static int capturing, handle;

#define WRITES(name, type, value) int name(type *out) { *out = value; return 0; }
#define CREATES(name) WRITES(name, void *, &handle)
WRITES(cudaGetDeviceCount, int, 1)
WRITES(cudaGetDevice, int, 0)
WRITES(cudaDriverGetVersion, int, 13000)
WRITES(cudaRuntimeGetVersion, int, 13000)
WRITES(cudaDeviceGetAttribute, int, 1024)
CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
CREATES(cudaGraphInstantiate)
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)

int cudaMemGetInfo(size_t *available, size_t *total) { *available = *total = 1ul << 34; return 0; }

int cudaGetDeviceProperties(int *fields) {
    // Byte offsets in CUDA 13's cudaDeviceProp.
    static const int values[][2] = {
        {308, 32}, {320, 1024}, {324, 1024}, {328, 1024}, {332, 64}, {336, 0x7fffffff},
        {340, 65535}, {344, 65535}, {360, 8}, {384, 80}, {604, 2048},
    };
    memset(fields, 0, 1008);
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) fields[values[i][0] / 4] = values[i][1];
    return 0;
}

const char *cudaGetErrorString(void) { return "mock"; }
const char *cudaGetErrorName(void) { return "mock"; }

// Memory

#define ALLOCATES(name) int name(void **out, size_t size) { return posix_memalign(out, 256, size); }
ALLOCATES(cudaMalloc)
ALLOCATES(cudaMallocHost)
ALLOCATES(cudaHostAlloc)
int cudaFree(void *memory) { free(memory); return 0; }
int cudaFreeHost(void *memory) { free(memory); return 0; }
int cudaMemset(void *to, int byte, size_t size) { memset(to, byte, size); return 0; }
int cudaMemsetAsync(void *to, int byte, size_t size) { launches++; return cudaMemset(to, byte, size); }

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    enum { TO_DEVICE = 1, TO_HOST = 2 };
    captured_transfers += capturing && (kind == TO_DEVICE || kind == TO_HOST);
    memmove(to, from, size);
    return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) {
    launches++;
    return cudaMemcpy(to, from, size, kind);
}

// Streams and graphs

int cudaStreamSynchronize(void) { waits++; captured_waits += capturing; return 0; }
int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(); }
int cudaStreamBeginCapture(void) { capturing = 1; captures++; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) { capturing = 0; *graph = &handle; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing; return 0; }

int cudaGraphLaunch(void *graph, void *stream) {
    replays++;
    foreign_launches += expected_stream && stream != expected_stream;
    return 0;
}

// Kernels

void *__cudaRegisterFatBinary(void) { return &handle; }
int __cudaLaunchKernel(void) { launches++; return 0; }
int cudaLaunchKernel(void) { return __cudaLaunchKernel(); }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
