// A stable merge sort of each row, which keeps only the first `count` entries of every sorted run.
// An entry is a key and its index in the row. The index breaks ties, so no two entries are equal.

constexpr int most_slots = 2048;

template <class T> INLINE bool is_above(T a, T b) { return a > b || (a != a && b == b); }

template <bool descending, class T, class I> INLINE bool precedes(T a, I a_index, T b, I b_index) {
    if (is_above(a, b)) return descending;
    return is_above(b, a) ? !descending : a_index < b_index;
}

// Cuts the rows into runs of `width`, a power of two, and sorts each with a bitonic network.
// A block takes `slots / width` runs. A row's results are `total` entries, `kept` for each run.
template <bool descending, class T>
INLINE void sort_runs(const T *keys, T *out_keys, int64_t *out_indices, const int64_t *sizes) {
    const int64_t rows = sizes[0], length = sizes[1], total = sizes[2];
    const int kept = sizes[3], width = sizes[4], slots = sizes[5];
    const int64_t runs = (length + width - 1) / width, first = (int64_t)blockIdx.x * (slots / width);
    __shared__ T key[most_slots];
    __shared__ int offset[most_slots];  // In the run, or -1 for padding, which sorts last.

    for (int slot = threadIdx.x; slot < slots; slot += 256) {
        const int64_t run = first + slot / width, row = run / runs;
        const int64_t index = run % runs * width + slot % width;
        const bool is_entry = row < rows && index < length;
        key[slot] = is_entry ? keys[row * length + index] : T(0);
        offset[slot] = is_entry ? slot % width : -1;
    }
    for (int sorted = 1; sorted < width; sorted *= 2) {
        for (int apart = sorted; apart > 0; apart /= 2) {
            __syncthreads();
            for (int pair = threadIdx.x; pair < slots / 2; pair += 256) {
                // The first step of a merge mirrors the second run, so all steps sort one way.
                const int low = 2 * pair - (pair & (apart - 1));
                const int high = low ^ (apart == sorted ? 2 * apart - 1 : apart);
                const T a = key[low], b = key[high];
                const int i = offset[low], j = offset[high];
                if (j >= 0 && (i < 0 || precedes<descending>(b, j, a, i)))
                    key[low] = b, key[high] = a, offset[low] = j, offset[high] = i;
            }
        }
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots; slot += 256) {
        if (offset[slot] < 0 || slot % width >= kept) continue;
        const int64_t run = first + slot / width;
        const int64_t at = run / runs * total + run % runs * kept + slot % width;
        out_keys[at] = key[slot];
        out_indices[at] = run % runs * width + offset[slot];
    }
}

// Merges neighbouring runs of `width`. A thread finds how many entries of the other run precede its own.
template <bool descending, class T>
INLINE void merge_runs(
    const T *keys, const int64_t *indices, T *out_keys, int64_t *out_indices, const int64_t *sizes
) {
    const int64_t rows = sizes[0], length = sizes[1], total = sizes[2], kept = sizes[3], width = sizes[4];
    const int64_t own = (int64_t)blockIdx.x * 256 + threadIdx.x, row = own / length;
    if (row >= rows) return;
    const int64_t run = own % length / width, start = smaller((run ^ 1) * width, length);
    const T key = keys[own];
    const int64_t index = indices[own], other = row * length + start;
    int64_t low = 0, high = smaller(width, length - start);
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (precedes<descending>(keys[other + middle], indices[other + middle], key, index)) low = middle + 1;
        else high = middle;
    }
    const int64_t rank = own % length % width + low;
    if (rank >= kept) return;
    out_keys[row * total + run / 2 * kept + rank] = key;
    out_indices[row * total + run / 2 * kept + rank] = index;
}
