// Writes the image to global memory, for a forward that streams it.

#include "basics.cuh"
#include "rows.cuh"
#include "image.cuh"

struct Arguments {
    Line* image;
    Parameters params;
};

KERNEL(hopper_pack)(const Arguments call) {
    gather_image<BLOCKS * THREADS>(call.image, call.params, block_index() * THREADS + thread_index());
}
