// Weights that do not fit in shared memory pass through a ring of stages, piece by piece. All warpgroups take the
// same pieces in the same order, each at its own pace. The last warp to leave a stage has it filled again.

struct Ring {
    static constexpr u32 COUNT = sizeof(PIECES) / sizeof(Piece);

    const Line* packed;
    u32 total, taken = 0, left = 0;

    INLINE void fill(u32 number) const {
        if (number >= total) return;
        Piece piece = PIECES[number % COUNT];
        u32 stage = number % STAGES;
        copy_and_signal(RING + stage * STAGE_LINES, packed + piece.line, piece.lines, SIGNALS + stage);
    }

    // For one thread, before the block's first barrier.
    INLINE void start() const {
        for (int stage = 0; stage < STAGES; ++stage) start_signal(SIGNALS + stage);
        fence_shared();
        for (int stage = 0; stage < STAGES; ++stage) fill(stage);
    }

    // The first line of the next piece, once that has arrived.
    INLINE int take() {
        u32 stage = taken % STAGES;
        await_signal(SIGNALS + stage, taken++ / STAGES % 2);
        return RING + stage * STAGE_LINES;
    }

    // Leaves the oldest piece taken. The matmuls that read it must have ended.
    INLINE void leave() {
        if (lane() == 0 && is_last_at<THREADS / 32>(SIGNALS + left % STAGES)) fill(left + STAGES);
        ++left;
    }
};
