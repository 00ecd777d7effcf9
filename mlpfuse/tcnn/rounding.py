"""tinycudann's fp32 arithmetic, to the last bit, which can decide how many vertices a grid level has."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

# A quadratic for each 64th of [0, 1), fitted to all 2^23 results of an H100.
# fmt: off
_CONSTANT = (
    33554435, 33919818, 34289182, 34662565, 35040018, 35421577, 35807292, 36197209, 36591372, 36989825,
    37392616, 37799797, 38211409, 38627504, 39048131, 39473337, 39903173, 40337690, 40776937, 41220970,
    41669836, 42123592, 42582286, 43045977, 43514717, 43988561, 44467565, 44951786, 45441278, 45936101,
    46436314, 46941971, 47453135, 47969867, 48492225, 49020269, 49554065, 50093674, 50639159, 51190582,
    51748011, 52311510, 52881146, 53456983, 54039091, 54627538, 55222393, 55823725, 56431607, 57046106,
    57667297, 58295254, 58930048, 59571754, 60220447, 60876205, 61539104, 62209220, 62886634, 63571424,
    64263672, 64963458, 65670863, 66385972,
)
_LINEAR = (
    22713, 22960, 23210, 23463, 23718, 23977, 24238, 24502, 24768, 25038, 25311, 25586, 25865, 26147, 26431,
    26719, 27010, 27304, 27602, 27902, 28206, 28513, 28824, 29138, 29455, 29776, 30100, 30428, 30759, 31094,
    31432, 31775, 32121, 32471, 32824, 33182, 33543, 33908, 34277, 34651, 35028, 35409, 35795, 36185, 36579,
    36977, 37380, 37787, 38198, 38614, 39035, 39460, 39889, 40324, 40763, 41207, 41655, 42109, 42568, 43031,
    43500, 43973, 44452, 44936,
)
_QUADRATIC = (
    494, 501, 506, 511, 518, 521, 527, 532, 541, 546, 551, 559, 564, 568, 577, 583, 589, 596, 600, 609, 615,
    622, 627, 633, 641, 647, 655, 661, 670, 677, 686, 691, 699, 705, 715, 721, 730, 739, 748, 753, 763, 773,
    779, 787, 796, 806, 813, 822, 833, 842, 849, 858, 870, 877, 887, 896, 909, 917, 925, 938, 946, 959, 969,
    980,
)
# fmt: on
_BIAS = 6114
_FRACTION_BITS, _OFFSET_BITS, _DROPPED_BITS = 23, 17, 19


def gpu_exp2(x: Tensor) -> Tensor:
    """What NVIDIA's ``ex2.approx.ftz`` gives for finite fp32 values below 128, in integer arithmetic."""
    one = 1 << _FRACTION_BITS
    fixed = (x.double() * one).long()
    fixed -= ((fixed < 0) & (fixed % one != 0)).long()  # A fraction is negated by flipping its bits.
    whole, segment, offset = fixed // one, fixed % one >> _OFFSET_BITS, fixed % (1 << _OFFSET_BITS)
    constant, linear, quadratic = fixed.new_tensor([_CONSTANT, _LINEAR, _QUADRATIC])[:, segment]
    significand = ((constant << 13) + linear * offset + quadratic * _short_square(offset) + _BIAS) >> 15
    bits = torch.where(whole < -126, 0, (whole + 126) * one + significand)
    return bits.int().view(torch.float32)


def _short_square(n: Tensor) -> Tensor:
    """The high bits of a square, without the carries from the partial products below them."""
    total = torch.zeros_like(n)
    for at in range(_OFFSET_BITS):
        by_itself, by_lower_bits = 1 << 2 * at, (n % (1 << at)) << (at + 1)
        total += (n >> at & 1) * ((by_itself >> _DROPPED_BITS) + (by_lower_bits >> _DROPPED_BITS))
    return total


def on_host(name: str, x: float) -> float:
    """An fp32 function of the C library, which does not always round as float64's would."""
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL(None)))
    return float(function(x))
