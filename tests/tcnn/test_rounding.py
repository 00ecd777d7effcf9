import hashlib

import pytest
import torch

from mlpfuse import tcnn
from mlpfuse.tcnn.rounding import gpu_exp2

#: Of an H100's exp2 at every 127th value in [1, 2), as little-endian integers in units of 2^-22.
DIGEST = "b8b009552e06ae05d52f465fe86c83c5c97c4b14844f7e03adcebb0307b7b2d6"


def fractions(step=1):
    return torch.arange(0, 2**23, step) / 2**23


def test_exp2_is_an_h100s():
    found = (gpu_exp2(1 + fractions(127)) * 2**22).numpy().astype("<i4")
    assert hashlib.sha256(found.tobytes()).hexdigest() == DIGEST


def test_exp2_truncates_its_argument_and_is_exact_on_whole_ones():
    x = fractions(8191) / 2
    assert torch.equal(gpu_exp2(x / 8), gpu_exp2((x * 2**20).floor() / 2**23))
    assert gpu_exp2(torch.arange(-126.0, 128)).tolist() == [2.0**n for n in range(-126, 128)]
    assert not gpu_exp2(torch.tensor([-126.5, -9000])).any()
    x = torch.linspace(-31, 31, 1000)
    torch.testing.assert_close(gpu_exp2(x).double(), x.double().exp2(), rtol=2**-22, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("start", "span"), [(1, 1), (0, 0.3), (2, 29), (-1, -1), (0, -0.3), (-2, -29)])
def test_exp2_is_this_gpus(start, span):
    x = start + span * fractions().cuda()
    found, expected = gpu_exp2(x), x.exp2()
    wrong = torch.stack([x, found, expected], 1)[found != expected]
    examples = [[*map(float.hex, row)] for row in wrong[:: len(wrong) // 8 + 1].tolist()]
    assert not len(wrong), f"{len(wrong)} differ; x, ours and the GPU's: {examples}"


@pytest.mark.parametrize(
    ("config", "sides"),
    [
        ({"base_resolution": 16, "per_level_scale": 1.5}, [16, 24, 36, 54, 81]),
        ({"base_resolution": 16, "per_level_scale": 3}, [16, 48, 144, 433]),
        ({"base_resolution": 25, "per_level_scale": 1.2}, [25, 31, 37]),  # A CPU's exp2 gives 36.
        ({"base_resolution": 16, "n_levels": 12}, [257]),  # A default scale found in float64 gives 256.
    ],
)
def test_every_machine_reads_a_level_with_a_gpus_stride(config, sides):
    module = tcnn.Encoding(2, {"otype": "DenseGrid", "n_levels": len(sides)} | config)
    assert [level.factors[1] for level in module._encoder.table.levels[-len(sides) :]] == sides
