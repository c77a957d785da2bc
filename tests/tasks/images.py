"""Regions around images whose pixels lie in [0, 1]."""

import math

import tightmax as tm


def around(image, radius):
    return tm.Ball(image, radius, norm=math.inf, clip=(0, 1))
