"""What tinycudann 2.0 gave. Sizes are from the library, and values from its fp32 kernels run on a CPU.

Inputs are in 4096ths. Parameters and output gradients are ``noise``.
"""

import json
from pathlib import Path

import pytest
import torch

_RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
VALUES, SIZES = (
    [pytest.param(case, id=f"{at} {case['config'].get('otype')}") for at, case in enumerate(_RECORDED[key])]
    for key in ("values", "sizes")
)


def noise(count):
    return torch.arange(1, count + 1) ** 2 * 40503 % 65521 / 32760 - 1
