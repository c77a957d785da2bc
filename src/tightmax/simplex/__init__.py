"""Softmax and the other maps onto the probability simplex, for NumPy and torch.

maps, losses, diagnostic   what users call
scores                     checks arguments and unifies the kinds of array
definitions, sparse        one array-API definition of each map
weights                    the functions g of the family g(x)/Σg(x)
dispatch                   chooses between a definition, a kernel and the exported form
pieces                     keeps temporary arrays small
tensors, autograd          everything that needs torch
kernels                    everything that needs numba
"""

from tightmax.simplex.diagnostic import Saturation, saturation
from tightmax.simplex.losses import (
    cross_entropy,
    entmax_loss,
    g_softmax_loss,
    sigsoftmax_loss,
    sparsemax_loss,
    spherical_softmax_loss,
    stablemax_loss,
    taylor_softmax_loss,
)
from tightmax.simplex.maps import (
    entmax,
    entmax_jvp,
    g_softmax,
    log_softmax,
    logsumexp,
    sigsoftmax,
    softmax,
    softmax_jvp,
    sparsemax,
    spherical_softmax,
    stablemax,
    taylor_softmax,
)

__all__ = [
    "Saturation",
    "cross_entropy",
    "entmax",
    "entmax_jvp",
    "entmax_loss",
    "g_softmax",
    "g_softmax_loss",
    "log_softmax",
    "logsumexp",
    "saturation",
    "sigsoftmax",
    "sigsoftmax_loss",
    "softmax",
    "softmax_jvp",
    "sparsemax",
    "sparsemax_loss",
    "spherical_softmax",
    "spherical_softmax_loss",
    "stablemax",
    "stablemax_loss",
    "taylor_softmax",
    "taylor_softmax_loss",
]
