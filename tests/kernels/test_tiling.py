from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from mlpfuse.backends.device import INTERPRETER
from mlpfuse.backends.triton.chain import configs
from mlpfuse.ir.workload import MODES, PLAIN, Workload
from mlpfuse.schedule import tiling
from tests.chains import chains


@given(chains(), st.sampled_from(list(MODES)), st.sampled_from(["resident", "streamed", "streamed-64"]))
def test_tiles_fit_registers_and_no_later_layer_is_sliced_twice(chain, mode, name):
    workload = Workload.of(chain, mode)
    tiles = tiling.tile_widths(
        chain.widths, workload.precision, configs.resolve(workload, INTERPRETER, name).forward
    )
    sliced = [tile < width for tile, width in zip(tiles, chain.widths, strict=True)]
    assert all(16 <= tile <= tiling.MAX_WHOLE_WIDTH and tile.bit_count() == 1 for tile in tiles)
    assert not any(before and after for before, after in pairwise(sliced[1:]))


@given(chains())
def test_packed_parameters_do_not_share_a_block(chain):
    packing = tiling.packing(Workload.of(chain), PLAIN)
    assert all(target.offset % packing.block == 0 for target in packing.targets)
    assert all(before.end <= after.offset for before, after in pairwise(packing.targets))
    assert packing.targets[-1].end <= packing.size
