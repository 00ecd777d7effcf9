// Stands in for hardware.cuh, so that the CUDA kernels run on a CPU. Each thread is a fibre.
//
// It is as unkind as the hardware may be: a warp runs as far ahead as barriers let it, matmuls read their
// operands only when they are waited for, and shared memory holds NaN until a copy into it has been awaited.

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define INLINE inline
#define OUT_OF_LINE
#define KERNEL(NAME) void kernel
#define UNROLLED
#define ROLLED
// The kernels are compiled without optimisation, which is quicker in all but the matmuls.
#define IN_MATMULS [[gnu::always_inline]] inline

struct Descriptor {
    int line, across, along;
    bool transposed;
};
struct Running {
    float* sums;
    const u32* held;
    Descriptor a, b;
    int columns, batch;
    bool add;
};
struct Fibre {
    ucontext_t context;
    jmp_buf paused;
    Running jobs[256];
    int first_job, job_count, batch, line;
    float shown;
    bool begun, ended;
};
struct Meeting {
    int arrived, round;
};
struct Signal {
    const Line* from;
    int to, lines, phase;
};

Fibre fibres[THREADS];
Meeting warps[THREADS / 32], barriers[16];
Signal signals[8];
jmp_buf scheduler;
Line* memory;
int memory_lines, current, block, blocks, row_of_blocks;
bool progressed;
const char* fault;

inline void fail(const char* why) {
    fault = why;
    _longjmp(scheduler, 1);
}
// Unlike swapcontext, these jumps make no system call.
inline void give_way() {
    if (!_setjmp(fibres[current].paused)) _longjmp(scheduler, 1);
}
inline void resume(Fibre& fibre) {
    if (_setjmp(scheduler)) return;
    if (fibre.begun) _longjmp(fibre.paused, 1);
    setcontext(&fibre.context);
}

inline void meet(Meeting& meeting, int count) {
    int round = meeting.round;
    progressed = true;
    if (++meeting.arrived == count) meeting = {0, round + 1};
    while (meeting.round == round) give_way();
    progressed = true;
}
inline void sync_warp() { meet(warps[current / 32], 32); }
IN_MATMULS Fibre& in_lane(int lane) { return fibres[current / 32 * 32 + lane]; }

IN_MATMULS Line* shared(int line) {
    if (line < 0 || line >= memory_lines) fail("an access outside shared memory");
    return memory + line;
}
inline int thread_index() { return current; }
inline int block_index() { return block; }
inline int block_count() { return blocks; }
inline int grid_row() { return row_of_blocks; }
#define REQUIRE(CONDITION) if (!(CONDITION)) fail("an assertion failed: " #CONDITION)
inline int uniform(int value) { return value; }
inline float exchanged(float value, int bits) {
    fibres[current].shown = value;
    sync_warp();
    value = in_lane(current % 32 ^ bits).shown;
    sync_warp();
    return value;
}
inline bool in_any_lane(bool flag) {
    fibres[current].shown = flag;
    sync_warp();
    for (int lane = 0; lane < 32; ++lane) flag |= in_lane(lane).shown != 0;
    sync_warp();
    return flag;
}
inline void sync_block() { meet(barriers[0], THREADS); }
template <int COUNT> void sync_team(int team) { meet(barriers[team + 1], COUNT); }
inline void fence_shared() {}
inline void prefetch(const void* start, int bytes) {
    if (size_t(start) % 16 || bytes % 16) fail("a misaligned prefetch");
}

inline void move_cores(int line, u32* pairs, bool storing) {
    fibres[current].line = line;
    sync_warp();
    for (int core = 0; core < 4; ++core) {
        u32& word = shared(in_lane(8 * core + current % 32 / 4).line)->words[current % 4];
        storing ? word = pairs[core] : pairs[core] = word;
    }
    sync_warp();
}
inline void store_cores(int line, const u32* pairs) { move_cores(line, (u32*)pairs, true); }
inline void load_cores(int line, u32* pairs) { move_cores(line, pairs, false); }

inline void start_signal(int signal) { signals[signal % 8] = {}, shared(signal)->words[2] = 0; }
inline void copy_and_signal(int to, const Line* from, int lines, int signal) {
    if (signals[signal % 8].from) fail("two copies on one signal");
    signals[signal % 8] = {from, to, lines, signals[signal % 8].phase};
    memset(shared(to + lines - 1) - (lines - 1), 0xff, 16 * lines);
}
inline void await_signal(int signal, int parity) {
    for (Signal& own = signals[signal % 8]; own.phase == parity;) {
        if (own.from) memcpy(shared(own.to), own.from, 16 * own.lines), own = {nullptr, 0, 0, !own.phase};
        else give_way();
    }
    progressed = true;
}
template <int COUNT> bool is_last_at(int signal) { return ++shared(signal)->words[2] % COUNT == 0; }

IN_MATMULS float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }

IN_MATMULS float widened(u32 pair) {
    if (BFLOAT) return __uint_as_float(pair << 16);
    float size = (pair & 0x7c00) == 0x7c00 ? (pair & 0x3ff ? NAN : INFINITY)
                                           : __uint_as_float((pair & 0x7fff) << 13) * 0x1p112f;
    return pair & 0x8000 ? -size : size;
}
inline float first_of(u32 pair) { return widened(pair); }
inline float second_of(u32 pair) { return first_of(pair >> 16); }

inline u32 rounded(float value) {
    u32 bits = __float_as_uint(value);
    if (value != value) return 0x7fff;
    if (BFLOAT) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    u32 sign = bits >> 16 & 0x8000;
    if (fabsf(value) >= 65520) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | u32(rintf(fabsf(value) * 0x1p24f));
    return sign | (((bits & 0x7fffffff) + 0xfff + (bits >> 13 & 1) >> 13) - (112 << 10));
}
inline u32 pair_of(float first, float second) { return rounded(first) | rounded(second) << 16; }
inline u32 relu_pair_of(float a, float b) { return pair_of(a <= 0 ? 0 : a, b <= 0 ? 0 : b); }
inline u32 pair_times(u32 a, u32 b) { return pair_of(first_of(a) * first_of(b), second_of(a) * second_of(b)); }
inline u32 pair_fma(u32 a, u32 b, u32 c) {
    return pair_of(fmaf(first_of(a), first_of(b), first_of(c)), fmaf(second_of(a), second_of(b), second_of(c)));
}
inline u32 less_square(u32 a, u32 b) {
    return pair_of(first_of(a) - first_of(b) * first_of(b), second_of(a) - second_of(b) * second_of(b));
}
inline u32 gated(u32 pair, u32 gate) {
    return pair & ((first_of(gate) == 0 ? 0 : 0xffff) | (second_of(gate) == 0 ? 0 : 0xffff0000));
}

template <int COUNT> void add_floats(void* to, const u32* words) {
    if (size_t(to) % (4 * COUNT)) fail("a misaligned addition");
    for (int i = 0; i < COUNT; ++i) ((float*)to)[i] += __uint_as_float(words[i]);
}
inline void add_one(u16* to, u16 value) { *to = rounded(first_of(*to) + first_of(value)); }
template <int COUNT> void add_pairs(void* to, const u32* pairs) {
    for (int i = 0; i < 2 * COUNT; ++i) add_one((u16*)to + i, pairs[i / 2] >> i % 2 * 16);
}

inline int saturated(float x) { return x != x ? 0 : fmin(fmax(x, -0x1p31), 0x1p31 - 1); }
inline float quick_exp2(float x) { return exp2f(x); }
inline float quick_log2(float x) { return log2f(x); }
inline float quick_reciprocal(float x) { return 1 / x; }
inline float inverse_root(float x) { return 1 / sqrtf(x); }
inline float quick_tanh(float x) { return tanhf(x); }
inline float quick_sin(float x) { return sinf(x); }
inline float quick_cos(float x) { return cosf(x); }

[[gnu::optimize(2)]] inline void read_across(const Descriptor& matrix, int across, float* values) {
    for (int along = 0; along < 16; ++along) {
        int core = matrix.line + across / 8 * matrix.across + along / 8 * matrix.along;
        int line = matrix.transposed ? along % 8 : across % 8, within = matrix.transposed ? across % 8 : along % 8;
        values[along] = widened(shared(core + line)->words[within / 2] >> within % 2 * 16);
    }
}

[[gnu::always_inline]] inline int exponent_of(float value) {
    return value == 0 ? -1000 : int(__builtin_bit_cast(u32, value) >> 23 & 255) - 127;
}

// As tensor cores add: each term is cut off 25 bits below the largest exponent, and the sum is cut to fp32.
[[gnu::optimize(2)]] inline float truncated_sum(float start, const float* a, const float* b) {
    int top = exponent_of(start);
    double exact = start;
    for (int i = 0; i < 16; ++i) {
        const int own = exponent_of(a[i]) + exponent_of(b[i]);
        top = own > top ? own : top, exact += double(a[i]) * b[i];
    }
    if (top < -300 || exact - exact != 0) return exact;
    const double steps = __builtin_bit_cast(double, i64(1023 + 25 - top) << 52);
    i64 total = start * steps;
    for (int i = 0; i < 16; ++i) total += i64(double(a[i]) * b[i] * steps);
    return __builtin_bit_cast(double, __builtin_bit_cast(i64, total / steps) >> 29 << 29);
}

[[gnu::optimize(2)]] inline void finish(int index) {
    const Running& job = fibres[current].jobs[index];
    int lane = current % 32;
    float a[2][16], b[16];
    for (int half = 0; half < 2; ++half) {
        if (!job.held) read_across(job.a, current % 128 / 32 * 16 + lane / 4 + 8 * half, a[half]);
        for (int along = 0; job.held && along < 16; ++along) {
            u32 pair = in_lane(lane / 4 * 4 + along % 8 / 2).jobs[index].held[along / 8 * 2 + half];
            a[half][along] = widened(pair >> along % 2 * 16);
        }
    }
    for (int own = 0; own < job.columns / 4; ++own) {
        read_across(job.b, own / 2 * 8 + lane % 4 * 2 + own % 2, b);
        for (int half = 0; half < 2; ++half) {
            float& sum = job.sums[own / 2 * 4 + 2 * half + own % 2];
            sum = truncated_sum(job.add ? sum : 0, a[half], b);
        }
    }
}

inline void begin_matmuls() {}
inline void commit_matmuls() { ++fibres[current].batch; }
template <int RUNNING = 0> void await_matmuls() {
    Fibre& own = fibres[current];
    sync_warp();
    while (own.first_job < own.job_count && own.jobs[own.first_job].batch < own.batch - RUNNING) {
        finish(own.first_job++);
    }
    sync_warp();
    if (own.first_job == own.job_count) own.first_job = own.job_count = 0;
}
template <class Value> void pin(Value&) {}

template <int N> struct Matmul {
    static_assert(N % 8 == 0 && N <= 256);

    template <int STEP, class Matrix> static Descriptor step_of(Matrix matrix) {
        return {matrix.line + 2 * STEP * Matrix::ALONG, Matrix::ACROSS, Matrix::ALONG, Matrix::TRANSPOSED};
    }
    static void start(float* sums, const u32* held, Descriptor a, Descriptor b, bool add) {
        Fibre& own = fibres[current];
        if (own.job_count == 256) fail("too many matmuls are running");
        own.jobs[own.job_count++] = {sums, held, a, b, N, own.batch, add};
    }
    template <bool ADD, int STEP, class A, class B> static void of_shared(float* sums, A a, B b) {
        start(sums, nullptr, step_of<STEP>(a), step_of<STEP>(b), ADD);
    }
    template <bool ADD, int STEP, class B> static void of_registers(float* sums, const u32* a, B b) {
        start(sums, a, {}, step_of<STEP>(b), ADD);
    }
};

const void* arguments;
void call_kernel();

inline void run_fibre() {
    fibres[current].begun = true;
    call_kernel();
    fibres[current].ended = progressed = true;
    give_way();
}

// Runs one warp until it is stuck, and says whether it got anywhere.
inline bool run_warp(int warp) {
    for (bool moved = false;; moved = true) {
        progressed = false;
        for (current = 32 * warp; current < 32 * warp + 32 && !fault; ++current) {
            if (!fibres[current].ended) resume(fibres[current]);
        }
        if (!progressed || fault) return moved;
    }
}

// Gives the fault, or null. In odd blocks the last warp leads.
extern "C" [[gnu::visibility("default")]] const char* launch(int count, int row, int shared_bytes,
                                                             const void* fields) {
    constexpr int STACK = 1 << 16, WARPS = THREADS / 32;
    char* stacks = (char*)malloc(size_t(THREADS) * STACK);
    memory = (Line*)malloc(shared_bytes), memory_lines = shared_bytes / 16;
    arguments = fields, blocks = count, row_of_blocks = row, fault = nullptr;
    for (block = 0; block < blocks && !fault; ++block) {
        memset(memory, 0xff, shared_bytes);
        for (int thread = 0; thread < THREADS; ++thread) {
            Fibre& fibre = fibres[thread];
            fibre.first_job = fibre.job_count = fibre.begun = fibre.ended = 0;
            getcontext(&fibre.context);
            fibre.context.uc_stack = {stacks + size_t(thread) * STACK, 0, STACK};
            makecontext(&fibre.context, run_fibre, 0);
        }
        for (bool moved = true; moved && !fault;) {
            moved = false;
            for (int warp = 0; warp < WARPS; ++warp) moved |= run_warp(block % 2 ? WARPS - 1 - warp : warp);
        }
        for (const Fibre& fibre : fibres) {
            if (!fault && (!fibre.ended || fibre.job_count)) fault = "a deadlock, or a matmul left running";
        }
        for (const Signal& signal : signals) {
            if (!fault && signal.from) fault = "a copy left running";
        }
    }
    free(stacks), free(memory);
    return fault;
}
