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

# ruff: noqa: F401 (these imports are the package's names)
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
