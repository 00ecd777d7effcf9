// Packing the weights: a chain's parameters, rounded, padded and cut into cores, as shared memory holds them.

using Parameters = const void* [PARAMETER_COUNT];

// The work is shared among WORKERS threads. Loops are unrolled so that many loads are in flight.
template <int LAYER, int WORKERS> INLINE void gather_layer(Line* packed, const Parameters& params, int worker) {
    constexpr Layer PLACE = LAYERS[LAYER];
    constexpr Source SOURCE = SOURCES[LAYER];
    constexpr int INS = EDGES[LAYER].width, OUTS = EDGES[LAYER + 1].width;
    constexpr int IN_CORES = EDGES[LAYER].padded / 8, COLUMNS = EDGES[LAYER + 1].padded;
    constexpr int LINES = IN_CORES * COLUMNS, TURNS = least(8, (LINES + WORKERS - 1) / WORKERS);

    ROLLED for (int first = 0; first < LINES; first += TURNS * WORKERS) {
        Line lines[TURNS];
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            u32 at = first + turn * WORKERS + worker;
            int in = at / 8 % IN_CORES * 8, out = feature_at<LAYER + 1>(at / 8 / IN_CORES * 8 + at % 8);
            i64 start = i64(out) * SOURCE.out_stride + i64(in) * SOURCE.in_stride;
            load_run<8, WIDE_PARAMETERS, SOURCE.vector>(
                lines[turn].words, params[SOURCE.weight], start, SOURCE.in_stride, out < OUTS ? INS - in : 0);
        }
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            u32 at = first + turn * WORKERS + worker, in_core = at / 8 % IN_CORES;
            if (at >= LINES) continue;
            Line* row = packed + PLACE.weight + at / 8 / IN_CORES * PLACE.out_stride + at % 8;
            if constexpr (EDGES[LAYER].run == 2) {
                row[in_core * PLACE.in_stride] = lines[turn];
            } else {
                UNROLLED for (int pair = 0; pair < 4; ++pair) {
                    u32 column = column_of<LAYER>(8 * in_core + 2 * pair);
                    row[column / 8 * PLACE.in_stride].words[column % 8 / 2] = lines[turn].words[pair];
                }
            }
        }
    }
}

// A bias is a line for each output, with the value first and zeros after it.
template <int WORKERS> INLINE void gather_biases(Line* packed, const Parameters& params, int worker) {
    ROLLED for (int column = worker; column < WIDEST; column += WORKERS) {
        Line lines[DEPTH] = {};
        EACH(LAYER, DEPTH, 1)
            constexpr Source SOURCE = SOURCES[LAYER];
            if constexpr (SOURCE.bias >= 0) {
                constexpr int OUTS = EDGES[LAYER + 1].width;
                int out = feature_at<LAYER + 1>(column);
                load_run<2, WIDE_PARAMETERS, false>(
                    lines[LAYER].words, params[SOURCE.bias], i64(out) * SOURCE.bias_stride, 0, out < OUTS);
            }
        END
        EACH(LAYER, DEPTH, 1)
            constexpr int BIAS = LAYERS[LAYER].bias, COLUMNS = EDGES[LAYER + 1].padded;
            if (BIAS >= 0 && column < COLUMNS) packed[BIAS + column] = lines[LAYER];
        END
    }
}

template <int WORKERS> INLINE void gather_packed(Line* packed, const Parameters& params, int worker) {
    u32 halves = pair_of(0.5f, 0.5f);
    if (worker < 8) packed[worker] = {{halves, halves, halves, halves}};
    gather_biases<WORKERS>(packed, params, worker);
    EACH(LAYER, DEPTH, 1)
        gather_layer<LAYER, WORKERS>(packed, params, worker);
    END
}
