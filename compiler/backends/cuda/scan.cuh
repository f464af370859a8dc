// The running sums of each row. `lanes` neighbouring threads, a power of two up to a warp, share a row.
template <class T> INLINE void scan_rows(const T *in, T *out, const int64_t *sizes) {
    const int64_t rows = sizes[0];
    const int length = sizes[1], lanes = sizes[2];
    const int64_t row = ((int64_t)blockIdx.x * 256 + threadIdx.x) / lanes;
    const int lane = threadIdx.x % lanes;
    T carried = 0;
    // Threads without an element stay, since every lane of a warp must shuffle.
    for (int start = 0; start < length; start += lanes) {
        const bool has_element = row < rows && start + lane < length;
        T sum = has_element ? in[row * length + start + lane] : T(0);
        for (int apart = 1; apart < lanes; apart *= 2) {
            const T earlier = __shfl_sync(~0u, sum, (lane - apart) & (lanes - 1), lanes);
            if (lane >= apart) sum += earlier;
        }
        sum += carried;
        if (has_element) out[row * length + start + lane] = sum;
        carried = __shfl_sync(~0u, sum, lanes - 1, lanes);
    }
}
