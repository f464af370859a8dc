/* The integer functions that generated expressions call, in C and in CUDA C. */
INLINE int64_t clamp_index(int64_t i, int64_t size) {
    i = i < 0 ? i + size : i;
    return i < 0 ? 0 : i >= size ? size - 1 : i;
}
INLINE int64_t floor_mod(int64_t a, int64_t b) {
    int64_t rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE int64_t integer_power(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
    uint64_t result = 1;
    for (uint64_t square = base; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) result *= square;
    return result;
}
