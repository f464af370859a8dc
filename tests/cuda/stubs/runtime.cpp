// Devices, memory, streams and graphs. Host memory serves as the device's, and work runs as soon as
// it is queued. A capture only records its work, which each replay then runs.
#include <cxxabi.h>
#include <malloc.h>
#include <pthread.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "stubs.h"

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };
using Graph = std::vector<Work>;
struct Capture {
    CaptureMode mode;
    pthread_t owner;
    bool is_invalid;
    Graph graph;
};

// These are never destroyed, since ONNX Runtime calls in while the process exits.
static auto &open_captures = *new std::map<void *, Capture>;
static auto &faults = *new std::string, &last_message = *new std::string;
static auto &kernel_names = *new std::map<const void *, const char *>;
static std::recursive_mutex mutex;
#define LOCKED std::lock_guard lock(mutex)

static thread_local int current_device, last_error, pushed_contexts;

extern "C" {
long launches, generated_launches, provider_launches, replays, captures, waits, captured_transfers;
long held_bytes, peak_bytes, live_graphs, loaded_libraries, devices_used, thread_order;
long skips_provider_kernels, refused_allocations, refused_captures, driver_version = 13000;
}

static int failure(Error code, const std::string &message) {
    LOCKED;
    last_message = message;
    return code;
}

int fault(Error code, const std::string &message) {
    LOCKED;
    faults += message + "\n";
    return failure(code, message);
}

int submit(void *stream, Work work) {
    {
        LOCKED;
        launches++;
        if (auto found = open_captures.find(stream); found != open_captures.end()) {
            found->second.graph.push_back(work);
            return SUCCESS;
        }
    }
    return work();
}

// Fails a call that the chosen captures do not permit, and invalidates them.
template <class Predicate> static int unless_capturing(Predicate forbids) {
    LOCKED;
    int error = SUCCESS;
    for (auto &[stream, capture] : open_captures)
        if (forbids(stream, capture)) {
            capture.is_invalid = true;
            error = failure(CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing");
        }
    return error;
}

static int unsafe_call() {
    return unless_capturing([](void *, Capture &capture) {
        return capture.mode == GLOBAL || (capture.mode == THREAD_LOCAL && capture.owner == pthread_self());
    });
}

template <class T, class U> static int give(T *out, U value) { return *out = value, SUCCESS; }

static void *new_handle() {
    LOCKED;
    static char *next = (char *)0x10000;
    return next += 16;
}

extern "C" {

// For the Python side

const char *stubs_take_faults() {
    LOCKED;
    static std::string taken;
    taken = faults, faults.clear(), last_error = SUCCESS;
    return taken.c_str();
}
int stubs_fault(const char *message) { return fault(INVALID_VALUE, message); }
int stubs_submit(void *stream, int (*run)(long), long number) { return submit(stream, [=] { return run(number); }); }

// The provider holds machine code alone, so its kernels cannot run. Neither can what no stub computes.
int stubs_cannot_run(const char *name) {
    launches++, provider_launches++;
    if (skips_provider_kernels) return SUCCESS;
    const std::string message = "no kernel image is available for execution on the device: ";
    return last_error = fault(NO_KERNEL_IMAGE, message + "the stubs cannot run " + name);
}

// Errors

int cudaPeekAtLastError() { return last_error; }
int cudaGetLastError() { int error = last_error; return last_error = SUCCESS, error; }
const char *cudaGetErrorName() { return "cudaErrorOfTheStubs"; }
const char *cudaGetErrorString() { return last_message.c_str(); }
int cuGetErrorString(int, const char **text) { return give(text, last_message.c_str()); }

// Devices: two, each like an H100

int cudaGetDeviceCount(int *count) { return give(count, 2); }
int cudaGetDevice(int *device) { return give(device, current_device); }
int cudaSetDevice(int device) { return devices_used |= 1 << device, give(&current_device, device); }
int stubs_select_device(int device) { return give(&current_device, device); }
int cuDeviceGet(int *device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char *name, int size) { return strncpy(name, "Stub GPU", size), SUCCESS; }
int cuDriverGetVersion(int *version) { return give(version, driver_version); }
int cudaDriverGetVersion(int *version) { return give(version, driver_version); }
int cudaRuntimeGetVersion(int *version) { return give(version, 13000); }
int cudaMemGetInfo(size_t *available, size_t *total) { return give(available, *total = 1ul << 34); }

// The real NVRTC asks any driver that it finds for private tables, and does without them.
int cuGetExportTable() { return NOT_FOUND; }

int cuDevicePrimaryCtxRetain(void **context, int device) { return devices_used |= 1 << device, give(context, new_handle()); }
int cuCtxPushCurrent_v2() { return pushed_contexts++, SUCCESS; }
int cuCtxPopCurrent_v2() { return pushed_contexts--, SUCCESS; }

int cuDeviceGetAttribute(int *value, int attribute) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_BYTES_OPT_IN = 97 };
    switch (attribute) {
    case MULTIPROCESSORS: return give(value, 132);
    case MAJOR: return give(value, 9);
    case MINOR: return give(value, 0);
    case SHARED_BYTES_OPT_IN: return give(value, 227 << 10);
    default: return give(value, 1024);
    }
}
int cudaDeviceGetAttribute(int *value, int attribute) { return cuDeviceGetAttribute(value, attribute); }

int cudaGetDeviceProperties(int *fields) {
    // Byte offsets in CUDA 13's cudaDeviceProp, and their values.
    static const int values[][2] = {
        {308, 32}, {320, 1024}, {324, 1024}, {328, 1024}, {332, 64}, {336, 0x7fffffff},
        {340, 65535}, {344, 65535}, {360, 9}, {384, 132}, {604, 2048},
    };
    memset(fields, 0, 1008);
    for (auto [offset, value] : values) fields[offset / 4] = value;
    return SUCCESS;
}

// Memory. Every bit of fresh memory is set, which is NaN in each floating-point type.

int cudaMalloc(void **memory, size_t size) {
    if (int error = unsafe_call()) return error;
    if (refused_allocations || posix_memalign(memory, 256, size)) return failure(OUT_OF_MEMORY, "out of memory");
    held_bytes += malloc_usable_size(*memory);
    peak_bytes = held_bytes > peak_bytes ? held_bytes : peak_bytes;
    return memset(*memory, 0xff, size), SUCCESS;
}
int cudaMallocHost(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaHostAlloc(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaFree(void *memory) { return held_bytes -= malloc_usable_size(memory), free(memory), unsafe_call(); }
int cudaFreeHost(void *memory) { return cudaFree(memory); }
int cudaMemset(void *to, int byte, size_t size) { return memset(to, byte, size), unsafe_call(); }
int cudaMemcpy(void *to, const void *from, size_t size) { return memmove(to, from, size), unsafe_call(); }

int cudaMemsetAsync(void *to, int byte, size_t size, void *stream) {
    return submit(stream, [=] { return memset(to, byte, size), SUCCESS; });
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction, void *stream) {
    enum { TO_DEVICE = 1, TO_HOST = 2 };
    {
        LOCKED;
        captured_transfers += open_captures.count(stream) && (direction == TO_DEVICE || direction == TO_HOST);
    }
    return submit(stream, [=] { return memmove(to, from, size), SUCCESS; });
}

// Streams

#define CREATES(name) int name(void **handle) { return give(handle, new_handle()); }
CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
CREATES(cublasLtCreate)

// A cuBLAS handle points at its stream.
int cublasCreate_v2(void ***handle) { return give(handle, new void *(nullptr)); }
int cublasSetStream_v2(void **handle, void *stream) { return give(handle, stream); }
int cublasDestroy_v2(void **handle) { return delete handle, SUCCESS; }
const char *cublasGetStatusName() { return "CUBLAS_STATUS_OF_THE_STUBS"; }
const char *cublasGetStatusString() { return cudaGetErrorString(); }

int cudaStreamSynchronize(void *stream) {
    waits++;
    return unless_capturing([=](void *captured, Capture &) { return captured == stream; });
}
int cudaDeviceSynchronize() { return waits++, unless_capturing([](void *, Capture &) { return true; }); }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    return submit(stream, [=] { return function(data), SUCCESS; });
}

// Graphs

static int needs_context(const char *name) {
    return pushed_contexts ? SUCCESS : fault(INVALID_CONTEXT, std::string(name) + " was called without a context");
}

int cudaStreamIsCapturing(void *stream, int *status) { LOCKED; return give(status, open_captures.count(stream)); }

int cuStreamBeginCapture_v2(void *stream, CaptureMode mode) {
    LOCKED;
    if (!stream || open_captures.count(stream)) return fault(INVALID_VALUE, "this stream cannot be captured");
    captures++;
    open_captures[stream] = {mode, pthread_self(), refused_captures && refused_captures--};
    return needs_context(__func__);
}

int cuStreamEndCapture(void *stream, Graph **graph) {
    LOCKED;
    auto ended = open_captures.extract(stream);
    if (!ended || ended.mapped().owner != pthread_self()) return fault(INVALID_VALUE, "this thread began no capture");
    if (ended.mapped().is_invalid) return failure(CAPTURE_INVALIDATED, "operation failed due to a previous error during capture");
    return live_graphs++, give(graph, new Graph(std::move(ended.mapped().graph)));
}

int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph) {
    live_graphs++, *executable = new Graph(*graph);
    return needs_context(__func__);
}
int cuGraphDestroy(Graph *graph) { return live_graphs--, delete graph, SUCCESS; }
int cuGraphExecDestroy(Graph *executable) { return cuGraphDestroy(executable); }

int cuGraphLaunch(Graph *executable) {
    replays++;
    for (Work &work : *executable)
        if (int error = work()) return error;
    return needs_context(__func__);
}

// The provider's own kernels

void *__cudaRegisterFatBinary() { return new_handle(); }
void __cudaRegisterFunction(void *, const void *function, char *, const char *name) { kernel_names[function] = name; }
int __cudaGetKernel(const void **kernel, const void *function) { return give(kernel, function); }

int __cudaLaunchKernel(const void *kernel) {
    const char *mangled = kernel_names.count(kernel) ? kernel_names[kernel] : "a kernel without a name";
    char *name = skips_provider_kernels ? nullptr : abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
    int error = stubs_cannot_run(name ? name : mangled);
    return free(name), error;
}
int cudaLaunchKernel(const void *kernel) { return __cudaLaunchKernel(kernel); }
}
