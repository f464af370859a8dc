// How a kernel that was built for the host meets the stub driver.
struct dim3 { unsigned x, y, z; };

// The build adds one of these, named NAME_entry, for each kernel.
struct Entry {
    void (*run)(const char *parameters);
    unsigned long parameter_bytes;
    unsigned most_threads;
    char *library, *shared, *library_end;  // The library ends with all its static shared memory.
};

extern "C" {
// The linker gives each library its own.
__attribute__((visibility("hidden"))) extern char __ehdr_start[], __bss_start[], _end[];

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
// Waits for the lanes of `mask`, and returns the value that each lane gave.
const unsigned long *warp_exchange(unsigned mask, unsigned long value);
}
