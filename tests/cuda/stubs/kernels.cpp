// Loads and runs generated kernels. Blocks run one after another, and their threads are fibers.
// A warp runs until each of its lanes stands at a barrier or has ended, so without a barrier one
// warp is as far ahead of the next as it can be.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

#include "kernel.h"
#include "stubs.h"

enum { WARP = 32, MOST_THREADS = 1024, MOST_PARAMETER_BYTES = 32764, STACK_BYTES = (256 << 10) + 256 };
enum ThreadOrder { ALTERNATING, FORWARDS, BACKWARDS };

extern "C" {
dim3 threadIdx, blockIdx, blockDim, gridDim;
// Builds CUDA source for the host, and returns the library's path or null. Python sets it.
const char *(*stubs_build)(const char *source);
}

struct Kernel {
    std::string name;
    const Entry *entry;
    unsigned launches = 0;
};

struct Buffer {
    char *start, *end;
    bool is_output;
    bool holds(const char *address, size_t size) const { return start <= address && address + size <= end; }
    bool overlaps(const Buffer &other) const { return start < other.end && other.start < end; }
};
static thread_local std::vector<Buffer> declared_buffers;

enum State { NEW, READY, AT_WARP, AT_BARRIER, ENDED };
struct Thread {
    State state;
    void *stack_pointer;
    unsigned mask;
    unsigned long offered;
};

static std::mutex one_kernel_at_a_time;
static Thread threads[MOST_THREADS], *running;
alignas(16) static char stacks[MOST_THREADS][STACK_BYTES];
static unsigned stacks_in_use;
static void *scheduler;
static const Entry *entry;
static const char *parameters;
static std::vector<Buffer> buffers;
static unsigned long exchanged[WARP];
static std::string problem;
static Error problem_code;

// Saves the registers that a call must keep, and goes on with another stack. For x86-64.
__attribute__((naked, noipa)) static void switch_stacks(void **from, void *to) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void pause_thread(State state) {
    running->state = state;
    switch_stacks(&running->stack_pointer, scheduler);
}

static void thread_main() {
    entry->run(parameters);
    pause_thread(ENDED);
}

static void resume(unsigned index) {
    running = &threads[index];
    threadIdx = {index % blockDim.x, index / blockDim.x % blockDim.y, index / blockDim.x / blockDim.y};
    const bool is_new = running->state == NEW;
    if (is_new) {
        void **top = (void **)(stacks[stacks_in_use] + STACK_BYTES);
        top[-2] = (void *)thread_main;
        running->stack_pointer = top - 8;
    }
    switch_stacks(&scheduler, running->stack_pointer);
    stacks_in_use += is_new && running->state != ENDED;
}

static void complain(Error code, const std::string &text) {
    if (problem.empty()) problem = text, problem_code = code;
}

extern "C" void __syncthreads() { pause_thread(AT_BARRIER); }

extern "C" const unsigned long *warp_exchange(unsigned mask, unsigned long value) {
    running->mask = mask, running->offered = value;
    pause_thread(AT_WARP);
    return exchanged;
}

// Kernels are built with -fsanitize=alignment, which calls this.
extern "C" void __ubsan_handle_type_mismatch_v1(const void *report) {
    const unsigned line = *(const unsigned *)((const char *)report + sizeof(char *));
    complain(MISALIGNED_ADDRESS, "misaligned address at line " + std::to_string(line));
    pause_thread(ENDED);
}

// Besides its tensors, a kernel may use its parameters and the data of its own library and this one.
static bool may_access(const char *address, size_t size, bool writes) {
    if (Buffer{__ehdr_start, _end}.holds(address, size) || Buffer{entry->library, entry->library_end}.holds(address, size))
        return true;
    for (const Buffer &buffer : buffers)
        if (buffer.holds(address, size) && (buffer.is_output || !writes)) return true;
    return false;
}

static void check_access(const char *address, size_t size, bool writes) {
    if (may_access(address, size, writes)) return;
    complain(ILLEGAL_ADDRESS, std::string(writes ? "a write" : "a read") + " out of bounds, by thread " +
                                  std::to_string(threadIdx.x) + " of block " + std::to_string(blockIdx.x));
    pause_thread(ENDED);
}

// With -fsanitize=kernel-address, a kernel calls these before each access through a pointer.
#define CHECKS(name, size, ...)                                                                             \
    extern "C" void __asan_load##name##_noabort(char *at, ##__VA_ARGS__) { check_access(at, size, false); } \
    extern "C" void __asan_store##name##_noabort(char *at, ##__VA_ARGS__) { check_access(at, size, true); }
CHECKS(1, 1) CHECKS(2, 2) CHECKS(4, 4) CHECKS(8, 8) CHECKS(16, 16) CHECKS(N, size, size_t size)
extern "C" void __asan_handle_no_return() {}

// Lets the lanes go on that wait only for each other. Returns whether there were any.
static bool release_lanes(Thread *lanes, unsigned count) {
    unsigned waiting = 0, released = 0;
    for (unsigned i = 0; i < count; i++) waiting |= unsigned(lanes[i].state == AT_WARP) << i;
    if (!waiting) return false;
    for (unsigned i = 0; i < count; i++)
        if (waiting >> i & 1 && lanes[i].mask >> i & 1 && !(lanes[i].mask & ~waiting))
            released |= 1u << i, lanes[i].state = READY;
    for (unsigned i = 0; i < WARP; i++) exchanged[i] = released >> i & 1 ? lanes[i].offered : ~0ul;
    if (!released) complain(LAUNCH_FAILED, "a warp operation that not all lanes of its mask reach");
    return released;
}

static void run_warp(unsigned first, unsigned count, bool backwards) {
    do {
        for (unsigned i = 0; i < count; i++) {
            const unsigned index = first + (backwards ? count - 1 - i : i);
            if (threads[index].state <= READY) resume(index);
        }
    } while (release_lanes(threads + first, count));
}

static void run_block(unsigned count, bool backwards) {
    const unsigned warps = (count + WARP - 1) / WARP;
    stacks_in_use = 0;
    for (unsigned i = 0; i < count; i++) threads[i].state = NEW;
    while (problem.empty()) {
        for (unsigned i = 0; i < warps; i++) {
            const unsigned first = WARP * (backwards ? warps - 1 - i : i);
            run_warp(first, std::min<unsigned>(WARP, count - first), backwards);
        }
        unsigned ended = 0;
        for (unsigned i = 0; i < count; i++) ended += threads[i].state == ENDED, threads[i].state = READY;
        if (ended == count) return;
        if (ended) complain(LAUNCH_FAILED, "a barrier that not all threads reach");
    }
}

struct Launch {
    Kernel kernel;
    dim3 grid, block;
    std::string arguments;
    std::vector<Buffer> tensors;

    // Unless a test fixes the order, it differs between neighbouring blocks and between runs.
    bool is_backwards(unsigned long index) const {
        return thread_order == ALTERNATING ? (kernel.launches + index) % 2 : thread_order == BACKWARDS;
    }

    // An arena hands out memory that may hold the last run's results. State in place is left alone.
    void poison_outputs() const {
        for (const Buffer &output : tensors) {
            const auto is_read = [&](const Buffer &other) { return !other.is_output && other.overlaps(output); };
            if (output.is_output && std::none_of(tensors.begin(), tensors.end(), is_read))
                memset(output.start, 0xff, output.end - output.start);
        }
    }

    int operator()() {
        std::lock_guard lock(one_kernel_at_a_time);
        entry = kernel.entry, parameters = arguments.data(), gridDim = grid, blockDim = block;
        buffers = {{arguments.data(), arguments.data() + arguments.size()}};
        buffers.insert(buffers.end(), tensors.begin(), tensors.end());
        problem.clear();
        poison_outputs();
        const unsigned long blocks = 1ul * grid.x * grid.y * grid.z;
        for (unsigned long i = 0; i < blocks && problem.empty(); i++) {
            const unsigned long index = is_backwards(0) ? blocks - 1 - i : i;
            blockIdx = {unsigned(index % grid.x), unsigned(index / grid.x % grid.y), unsigned(index / grid.x / grid.y)};
            // A block whose threads never waited has shared nothing, so the poison is still there.
            if (!i || stacks_in_use) memset(entry->shared, 0xff, entry->library_end - entry->shared);
            run_block(block.x * block.y * block.z, is_backwards(index));
        }
        kernel.launches++;
        return problem.empty() ? SUCCESS : fault(problem_code, kernel.name + ": " + problem);
    }

    const char *broken_limit() const {
        if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y >> 16 || grid.z >> 16) return "grid";
        const unsigned long count = 1ul * block.x * block.y * block.z;
        if (!count || block.z > 64 || count > std::min<unsigned>(MOST_THREADS, kernel.entry->most_threads)) return "block";
        const size_t bytes = arguments.size();
        return bytes != kernel.entry->parameter_bytes || bytes > MOST_PARAMETER_BYTES ? "parameters" : nullptr;
    }
};

extern "C" {

// The tensors of this thread's next launch. The outputs come last.
void stubs_declare_buffers(int count, int outputs, char **starts, size_t *sizes) {
    declared_buffers.clear();
    for (int i = 0; i < count; i++) declared_buffers.push_back({starts[i], starts[i] + sizes[i], i >= count - outputs});
}

// On the stubs, an image is CUDA source.
int cuLibraryLoadData(void **library, const char *image) {
    const char *path = stubs_build(image);
    if (!path) return INVALID_IMAGE;
    if (!(*library = dlopen(path, RTLD_NOW))) return fault(INVALID_IMAGE, dlerror());
    return loaded_libraries++, SUCCESS;
}

int cuLibraryUnload(void *library) { return loaded_libraries--, dlclose(library); }

int cuLibraryGetKernel(Kernel **kernel, void *library, const char *name) {
    const Entry *found = (const Entry *)dlsym(library, (std::string(name) + "_entry").c_str());
    if (!found) return fault(NOT_FOUND, std::string("there is no kernel ") + name);
    return *kernel = new Kernel{name, found}, SUCCESS;
}

int cuLaunchKernel(Kernel *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared_bytes, void *stream, void **separate, void **packed) {
    if (separate || packed[0] != (void *)1 || packed[2] != (void *)2 || packed[4])
        return fault(INVALID_VALUE, "the stubs take a kernel's parameters in one buffer");
    if (shared_bytes) return fault(INVALID_VALUE, "the stubs have no dynamic shared memory");
    // As the real driver does, this copies the arguments now.
    const std::string arguments((char *)packed[1], *(size_t *)packed[3]);
    Launch launch = {*kernel, {gx, gy, gz}, {bx, by, bz}, arguments, declared_buffers};
    if (const char *limit = launch.broken_limit()) return fault(INVALID_VALUE, kernel->name + ": invalid size of " + limit);
    generated_launches++, kernel->launches++;
    return submit(stream, launch);
}
}
