// Combines the rows of `source` into a copy of `base`, in the order of the source and without atomics.
//
// A warp owns `span` rows and 32 vectors of columns of one batch. It reads all of the batch's
// indices, 32 at a time, and takes the rows that are its own. Without a base it starts from `fill`.
// The result may be the base itself.
struct Replace { template <class T> INLINE T of(T, T b) { return b; } };

template <class Op, class T, class Index, int lanes>
INLINE void scatter(const T *base, T fill, const Index *indices, const T *source, T *result, const int64_t *sizes) {
    typedef Vector<T, lanes> Lanes;
    const int64_t batches = sizes[0], rows = sizes[1], count = sizes[2], width = sizes[3] / lanes, span = sizes[4];
    const int64_t across = (width + 31) / 32, down = (rows + span - 1) / span;
    const int64_t warp = (int64_t)blockIdx.x * 8 + threadIdx.x / 32, batch = warp / across / down;
    const int64_t top = warp / across % down * span, left = warp % across * 32;
    const int64_t height = batch < batches ? smaller(span, rows - top) : 0;
    const int lane = threadIdx.x % 32, own_width = smaller<int64_t>(32, width - left);
    const int64_t corner = (batch * rows + top) * width + left;
    Lanes *const tile = (Lanes *)result + corner;

    for (int64_t i = lane; base != result && i < height * own_width; i += 32) {
        const int64_t at = i / own_width * width + i % own_width;
        Lanes start;
        if (base) start = ((const Lanes *)base)[corner + at];
        else EACH_LANE(lanes) start.lanes[j] = fill;
        tile[at] = start;
    }
    __syncthreads();

    for (int64_t first = 0; height && first < count; first += 32) {
        const int64_t row = first + lane < count ? indices[batch * count + first + lane] - top : -1;
        for (unsigned own = __ballot_sync(~0u, row >= 0 && row < height); own; own &= own - 1) {
            const int from = __ffs(own) - 1;
            const int64_t at = __shfl_sync(~0u, row, from) * width + lane;
            if (lane < own_width) {
                const Lanes term = ((const Lanes *)source)[(batch * count + first + from) * width + left + lane];
                Lanes sum = tile[at];
                EACH_LANE(lanes) sum.lanes[j] = Op::of(sum.lanes[j], term.lanes[j]);
                tile[at] = sum;
            }
        }
    }
}
