"""A script: tiny constants are read rightly after torch's workers have begun to flush them."""

import math

import numpy as np
import torch

import tightmax as tm

SIZE, TINY, HUGE, REST = 2**17, 2.0**-1030, 2.0**1000, 2.0**30


def full(value, dtype=np.float64):
    return torch.from_numpy(np.full(SIZE, value, dtype))


class Last(torch.nn.Module):
    """The last entry of a function, which a worker computes."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)[-1:]


def main():
    torch.set_num_threads(2)
    torch.set_flush_denormal(True)
    torch.ones(SIZE).sum()
    torch.set_flush_denormal(False)
    tiny, huge, narrow = full(TINY), full(HUGE), full(2.0**-127, np.float32)
    near, normal = full(2.0**-1021 + TINY), full(2.0**-1021)
    assert (tiny * huge)[-1] == 0
    identities = {
        "merged scales": lambda x: x * tiny * huge * REST,
        "a quotient": lambda x: x * (tiny / full(1 / HUGE)) * REST,
        "a difference of normal numbers": lambda x: x * ((near - normal) * huge) * REST,
        "a comparison": lambda x: x * (narrow > 0),
        "a narrow weight": lambda x: x * narrow * 2.0**127,
    }
    for name, function in identities.items():
        found = tm.bounds(tm.load(Last(function), full(1.0)), tm.Box(1, 1), effort=0)
        assert found.lower[0] <= 1 <= found.upper[0], name
    ball = tm.Ball(full(0.0), 1, math.inf, clip=(0, tiny))
    assert tm.bounds(tm.load(Last(torch.relu), full(1.0)), ball, effort=0).upper[0] >= TINY
    assert torch.get_num_threads() == 2 and (tiny * huge)[-1] == 0


if __name__ == "__main__":
    main()
