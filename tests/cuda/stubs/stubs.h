// What the parts of the stub driver share.
#pragma once
#include <functional>
#include <string>

// The runtime API and the driver API agree on these codes.
enum Error {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201,
    NO_KERNEL_IMAGE = 209, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901,
};

using Work = std::function<int()>;

// Runs the work at once, or records it if the stream is being captured.
int submit(void *stream, Work work);

// Reports a mistake of the code under test. The test fails even if the error is caught.
int fault(Error code, const std::string &message);

// Python reads and writes these by name.
extern "C" {
extern long launches, generated_launches, loaded_libraries, thread_order;
}
