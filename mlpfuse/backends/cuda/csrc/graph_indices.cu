// Fails as PyTorch's own kernels do where an index is out of range. In a row kernel, the call that an assertion
// makes would have ptxas run the matmuls one by one.

#include "basics.cuh"

struct Arguments {
    i64 rows;
    struct {
        const i64* indices;
        i64 size;
    } picks[sizeof(WRAPS) / sizeof(bool)];
};

KERNEL(hopper_graph_indices)(const __grid_constant__ Arguments call) {
    for (i64 row = block_index() * THREADS + thread_index(); row < call.rows; row += block_count() * THREADS) {
        UNROLLED for (int at = 0; at < sizeof(WRAPS) / sizeof(bool); ++at) {
            const i64 index = call.picks[at].indices[row], size = call.picks[at].size;
            REQUIRE((WRAPS[at] ? -size : 0) <= index && index < size && "index out of bounds");
        }
    }
}
