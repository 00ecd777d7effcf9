"""The Triton kernel for each gradient of the sum that ir/grid.py describes.

A program takes a tile of rows on a few levels, and programs start in the order of their levels, so that the
entries in use stay in L2. A row has a lane for each side of the first axis. Those two entries mostly share a
sector, even when hashed, and one instruction then reads both or adds to both.
"""

# Triton's tuples grow as loops unroll, and an annotation would make them constants.
# mypy: disable-error-code="assignment,misc"

import triton
import triton.language as tl


@triton.jit
def _share(t: tl.tensor, far: tl.tensor, COUNT: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """Of the near or the far side, differentiated COUNT times."""
    if P.degree < COUNT:
        share = 0 * t
    elif P.degree == 0:
        share = 0 * t + 1
    elif P.degree == 1:
        share = t if COUNT == 0 else 0 * t + 1
    elif COUNT == 0:
        share = t * t * (3 - 2 * t)
    elif COUNT == 1:
        share = 6 * t * (1 - t)
    else:
        share = 6 - 12 * t if COUNT == 2 else 0 * t - 12
    if P.degree > 0:
        share = tl.where(far, share, 1 - share if COUNT == 0 else -share)
    return share


@triton.jit
def _cell(coordinate: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Its first vertex as a 32-bit word, and the place within it. A wild value is clamped, and NaN is 0."""
    position = tl.fma(coordinate, tl.broadcast_to(scale, coordinate.shape), 0.5 + tl.zeros_like(coordinate))
    low = tl.floor(position)
    whole = tl.where(tl.abs(low) < 2.0**31, low, 0.0).to(tl.int32)
    whole = tl.where(low >= 2.0**31, 2**31 - 1, tl.where(low <= -(2.0**31), -(2**31), whole))
    return whole.to(tl.int32).to(tl.uint32, bitcast=True), position - low


@triton.jit
def _level(fields: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Its scale, start, size, whether it is hashed, and the factor of each axis."""
    found = (tl.load(fields).to(tl.float32, bitcast=True), tl.load(fields + 1))
    for at in tl.static_range(2, 4 + P.dimensions):
        found += (tl.load(fields + at).to(tl.uint32, bitcast=True),)
    return found


@triton.jit
def _corner(
    level: tl.tuple, cells: tl.tuple, side: tl.tensor, CORNER: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """The places of its entry's features, and its weight in each partial derivative."""
    total, mixed = tl.zeros_like(side), tl.zeros_like(side)
    sides = ()
    for axis in tl.static_range(P.dimensions):
        sides += (side if axis == 0 else tl.zeros_like(side) + (CORNER * 2 >> axis) % 2,)
        term = (cells[axis][0] + sides[axis]) * level[4 + axis]
        total, mixed = total + term, mixed ^ term
    entry = level[1] + (tl.where(level[3] != 0, mixed, total) % level[2]).to(tl.int32)
    weights = ()
    for partial in tl.static_range(len(P.partials)):
        weight = _share(cells[0][1], sides[0] != 0, P.partials[partial][0], P)
        for axis in tl.static_range(1, P.dimensions):
            weight *= _share(cells[axis][1], sides[axis] != 0, P.partials[partial][axis], P)
        for _ in tl.static_range(P.order):
            weight *= level[0]
        weights += (weight,)
    return entry[:, None] * P.features + tl.arange(0, P.features)[None, :], weights


@triton.jit
def _combined(weights: tl.tuple, coefficients: tl.tuple, P: tl.constexpr) -> tl.tensor:
    total = weights[0] if P.order == 0 else weights[0] * coefficients[0]
    for partial in tl.static_range(1, len(P.partials)):
        total += weights[partial] * coefficients[partial]
    return total[:, None]


@triton.jit
def grid_kernel(
    x: tl.tensor,
    levels: tl.tensor,
    entries: tl.tensor,
    features: tl.tensor,
    coefficients: tl.tensor,
    rows: tl.tensor,
    P: tl.constexpr,
) -> None:
    """It writes the factor ``P.by``. Entries are added to, and coefficients have a part for each group."""
    COUNT: tl.constexpr = len(P.partials)
    LANES: tl.constexpr = P.rows * P.sides
    first_row, first_level = tl.program_id(0).to(tl.int64) * P.rows, tl.program_id(1) * P.group
    row = first_row + tl.arange(0, LANES) // P.sides
    real, row, side = row < rows, tl.minimum(row, rows - 1), (tl.arange(0, LANES) % P.sides).to(tl.uint32)
    point, given, sums = (), (), ()
    for axis in tl.static_range(P.dimensions):
        point += (tl.load(x + row * P.dimensions + axis),)
    for partial in tl.static_range(COUNT):
        if P.by == "coefficients":
            sums += (tl.zeros((LANES,), tl.float32),)
        elif P.order > 0:
            given += (tl.load(coefficients + row * COUNT + partial),)
    tile = tl.zeros((P.rows, P.group, P.features), tl.float32)
    if P.copies > 1:
        entries += tl.program_id(0) % P.copies * P.pitch

    for within in tl.static_range(P.group):
        level, cells = _level(levels + (first_level + within) * (4 + P.dimensions), P), ()
        for axis in tl.static_range(P.dimensions):
            cells += (_cell(point[axis], level[0]),)
        if P.by == "features":
            own = tl.zeros((LANES, P.features), tl.float32)
        else:
            columns = (first_level + within) * P.features + tl.arange(0, P.features)
            own = tl.load(features + row[:, None] * P.width + columns[None, :]).to(tl.float32)
        for corner in tl.static_range(P.corners):
            places, weights = _corner(level, cells, side, corner, P)
            if P.by == "features":
                own += _combined(weights, given, P) * tl.load(entries + places)
            elif P.by == "entries":
                tl.atomic_add(
                    entries + places, _combined(weights, given, P) * own, real[:, None], sem="relaxed"
                )
            else:
                along, before, sums = tl.sum(own * tl.load(entries + places), 1), sums, ()
                for partial in tl.static_range(COUNT):
                    sums += (before[partial] + weights[partial] * along,)
        if P.by == "features":
            both = tl.sum(own.reshape(P.rows, P.sides, P.features), 1)
            tile = tl.where(tl.arange(0, P.group)[None, :, None] == within, both[:, None, :], tile)

    row = first_row + tl.arange(0, P.rows)
    if P.by == "features":
        columns = first_level * P.features + tl.arange(0, P.group * P.features)
        values = tile.reshape(P.rows, P.group * P.features)
        tl.store(features + row[:, None] * P.width + columns[None, :], values, (row < rows)[:, None])
    elif P.by == "coefficients":
        for partial in tl.static_range(COUNT):
            both = tl.sum(sums[partial].reshape(P.rows, P.sides), 1)
            tl.store(coefficients + (tl.program_id(1) * rows + row) * COUNT + partial, both, row < rows)
