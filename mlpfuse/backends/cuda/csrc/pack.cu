// Writes the packed weights to global memory, for a forward that streams them.

#include "basics.cuh"
#include "rows.cuh"
#include "packed.cuh"

struct Arguments {
    Line* packed;
    Parameters params;
};

KERNEL(hopper_pack)(const Arguments call) {
    gather_packed<BLOCKS * THREADS>(call.packed, call.params, block_index() * THREADS + thread_index());
}
