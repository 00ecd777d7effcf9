// Every Hopper instruction that the kernels use. The rest is plain C++, which the tests also run on a CPU.
// Shared memory is addressed in lines of 16 bytes.

#define INLINE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__
#define KERNEL(NAME) extern "C" __global__ __launch_bounds__(THREADS, 1) void NAME
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

extern __shared__ __align__(128) Line shared_lines[];

INLINE Line* shared(int line) { return shared_lines + line; }
INLINE u32 shared_address(int line) { return u32(__cvta_generic_to_shared(shared_lines)) + 16 * line; }

INLINE int thread_index() {
    __builtin_assume(threadIdx.x < THREADS);
    return threadIdx.x;
}
INLINE int block_index() { return blockIdx.x; }
INLINE int block_count() { return gridDim.x; }
INLINE int grid_row() { return blockIdx.y; }

#define REQUIRE assert

// Tells the compiler that a warp agrees on the value, which it can then keep in a uniform register.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// The value of the lane whose number differs from this one's in these bits.
INLINE float exchanged(float value, int bits) { return __shfl_xor_sync(~0u, value, bits); }
INLINE bool in_any_lane(bool flag) { return __any_sync(~0u, flag); }

INLINE void sync_block() { __syncthreads(); }

template <int COUNT> INLINE void sync_team(int team) {
    asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(COUNT) : "memory");
}

// Makes this thread's writes to shared memory visible to the tensor cores.
INLINE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void prefetch(const void* start, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

// Four cores of 8 x 8 values. Lane i names row i % 8 of core i / 8, and holds pair i of each core.
INLINE void store_cores(int line, const u32* pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(line)),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

INLINE void load_cores(int line, u32* pairs) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(line))
                 : "memory");
}

// A signal is one line: a barrier that each finished copy flips, then a counter.
INLINE void start_signal(int signal) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(signal)) : "memory");
    shared(signal)->words[2] = 0;
}

INLINE void copy_and_signal(int to, const Line* from, int lines, int signal) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(to)),
        "l"(from), "r"(16 * lines), "r"(shared_address(signal))
        : "memory");
}

INLINE void await_signal(int signal, int parity) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra AGAIN; }" ::"r"(shared_address(signal)),
        "r"(parity)
        : "memory");
}

// True for every COUNT-th caller.
template <int COUNT> INLINE bool is_last_at(int signal) {
    return atomicInc(&shared(signal)->words[2], COUNT - 1) == COUNT - 1;
}

#if BFLOAT
#define HALF "bf16"
#else
#define HALF "f16"
#endif

INLINE u32 pair_of(float first, float second) {
    u32 pair;
    asm("cvt.rn." HALF "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

INLINE float first_of(u32 pair) {
    if (BFLOAT) return __uint_as_float(pair << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair)));
    return value;
}

// Clamps, rounds and packs in one instruction, and keeps NaN.
INLINE u32 relu_pair_of(float first, float second) {
    u32 pair;
    asm("cvt.rn.relu." HALF "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

INLINE u32 pair_times(u32 a, u32 b) {
    u32 pair;
    asm("mul." HALF "x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    return pair;
}

INLINE u32 pair_fma(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn." HALF "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// a - b * b, rounded once.
INLINE u32 less_square(u32 a, u32 b) {
    u32 pair;
    asm("{ .reg .b32 minus; neg." HALF "x2 minus, %2; fma.rn." HALF "x2 %0, minus, %2, %1; }"
        : "=r"(pair)
        : "r"(a), "r"(b));
    return pair;
}

// Each half of `pair`, unless that of `gate` is zero.
INLINE u32 gated(u32 pair, u32 gate) {
    u32 keep;
    asm("set.neu.u32." HALF "x2 %0, %1, %2;" : "=r"(keep) : "r"(gate), "r"(0));
    return pair & keep;
}

// Adds to 16-bit values in global memory, without waiting for them.
template <int COUNT> INLINE void add_pairs(void* to, const u32* pairs) {
    if constexpr (COUNT == 4) {
        asm volatile("red.global.add.noftz.v4." HALF "x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(pairs[0]),
                     "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
    } else {
        UNROLLED for (int i = 0; i < COUNT; ++i) {
            asm volatile("red.global.add.noftz." HALF "x2 [%0], %1;" ::"l"((u32*)to + i), "r"(pairs[i]));
        }
    }
}

// The same in fp32.
template <int COUNT> INLINE void add_floats(void* to, const u32* words) {
    if constexpr (COUNT == 4) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(__uint_as_float(words[0])),
                     "f"(__uint_as_float(words[1])), "f"(__uint_as_float(words[2])), "f"(__uint_as_float(words[3])));
    } else if constexpr (COUNT == 2) {
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(__uint_as_float(words[0])),
                     "f"(__uint_as_float(words[1])));
    } else {
        static_assert(COUNT == 1);
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(__uint_as_float(words[0])));
    }
}

INLINE void add_one(u16* to, u16 value) {
    asm volatile("red.global.add.noftz." HALF " [%0], %1;" ::"l"(to), "h"(value));
}

// A whole number, clamped to 32 bits. NaN gives 0.
INLINE int saturated(float x) { return __float2int_rz(x); }

#define APPROXIMATE(NAME, INSTRUCTION)                           \
    INLINE float NAME(float x) {                                 \
        float y;                                                 \
        asm(INSTRUCTION ".f32 %0, %1;" : "=f"(y) : "f"(x));      \
        return y;                                                \
    }
APPROXIMATE(quick_exp2, "ex2.approx.ftz")
APPROXIMATE(quick_log2, "lg2.approx.ftz")
APPROXIMATE(quick_reciprocal, "rcp.approx.ftz")
APPROXIMATE(quick_tanh, "tanh.approx")
APPROXIMATE(quick_sin, "sin.approx.ftz")
APPROXIMATE(quick_cos, "cos.approx.ftz")
// As in PyTorch's norms. An exact root and quotient have branches, across which loads wait for one another.
APPROXIMATE(inverse_root, "rsqrt.approx")

// Matmuls run in the background. They start after `begin`, and a batch of them is closed by `commit`.
INLINE void begin_matmuls() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_matmuls() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the latest RUNNING batches are unfinished.
template <int RUNNING = 0> INLINE void await_matmuls() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// The compiler does not know that matmuls touch registers later. This keeps their uses on one side of it.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// d (64 x N) is set to, or with ADD increased by, step STEP of a (64 x 16) times b (16 x N).
template <int N> struct Matmul;

// Descriptors are put together from halves, since ptxas before 13.3 can get their 64-bit sums wrong.
#define DESCRIBE(NAME, LINE, LOW, HIGH) \
    ".reg .b64 " NAME "; add.u32 low, " LINE ", " LOW "; mov.b64 " NAME ", {low, " HIGH "};"
#define DESCRIPTION(STEP, TYPE, MATRIX) \
    "r"((shared_address(0) >> 4 & 0x3fff) + MATRIX.line), \
        "n"(2 * STEP * TYPE::ALONG + (TYPE::ALONG << 16)), "n"(TYPE::ACROSS)
#define MULTIPLY(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." HALF "." HALF " "

// Sums that are only set must be plain outputs. Read while undefined, two matmuls' sums get merged into one.
#define WITH_SUMS(N, TEXT, ...)                                              \
    if constexpr (ADD) asm volatile(TEXT : OPERANDS_##N("+f") : __VA_ARGS__); \
    else asm volatile(TEXT : OPERANDS_##N("=f") : __VA_ARGS__)

// SUMS names the operands of d, and P0 to P8 those that follow.
#define DEFINE_MATMUL(N, SUMS, P0, P1, P2, P3, P4, P5, P6, P7, P8)                                            \
    template <> struct Matmul<N> {                                                                            \
        template <bool ADD, int STEP, class A, class B> static INLINE void of_shared(float* d, A a, B b) {    \
            WITH_SUMS(N,                                                                                      \
                      "{ .reg .b32 low;" DESCRIBE("a", P0, P1, P2) DESCRIBE("b", P3, P4, P5) MULTIPLY(N) SUMS \
                      ", a, b, " P6 ", 1, 1, " P7 ", " P8 "; }",                                              \
                      DESCRIPTION(STEP, A, a), DESCRIPTION(STEP, B, b), "n"(int(ADD)),                        \
                      "n"(int(A::TRANSPOSED)), "n"(int(B::TRANSPOSED)));                                      \
        }                                                                                                     \
        template <bool ADD, int STEP, class B> static INLINE void of_registers(float* d, const u32* a, B b) { \
            WITH_SUMS(N,                                                                                      \
                      "{ .reg .b32 low;" DESCRIBE("b", P4, P5, P6) MULTIPLY(N) SUMS                           \
                      ", {" P0 ", " P1 ", " P2 ", " P3 "}, b, " P7 ", 1, 1, " P8 "; }",                       \
                      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), DESCRIPTION(STEP, B, b), "n"(int(ADD)),     \
                      "n"(int(B::TRANSPOSED)));                                                               \
        }                                                                                                     \
    };

#include "matmul_sizes.h"
