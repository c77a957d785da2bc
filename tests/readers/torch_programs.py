"""Random torch programs, with constants of mixed types, masks, views and writes in place.

A program is a list of seeded lines, each of which adds to a pool of tensors or writes to one.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn)
DISCRETE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SHAPE = (2, 3, 4)


class Draw(random.Random):
    """The choices of one line."""

    def __init__(self, seed, pool, stored):
        super().__init__(seed)
        self.pool, self.stored = pool, stored

    def x(self):
        return self.choice(self.pool[-3:] if self.random() < 0.7 else self.pool)

    def axis(self, x):
        return self.randrange(-x.dim(), x.dim())

    def number(self):
        return self.choice([0, 1, 2, -1, 3, 0.1, -0.3, 0.5, 1.0, 200, True])

    def flag(self):
        return self.random() < 0.5

    def constant(self, shape, depth=2):
        """Of any type, computed from stored tensors, and broadcasting to `shape`."""
        shape = tuple(shape)
        if depth and self.random() < 0.75:
            a, b = (self.constant(shape, depth - 1) for _ in "ab")
            return self.choice(CONSTANT_LINES)(self, a, b)
        own = [self.choice([size, size, 1]) for size in shape[self.randint(0, len(shape) // 2) :]]
        stored = self.choice(self.stored)
        return stored.repeat(math.prod(own) // len(stored) + 1)[: math.prod(own)].view(own)

    def mask(self, shape):
        return self.constant(shape) > self.choice([0, 0.1, 1])

    def real(self, *shape):
        return self.constant(shape, 1).to(self.pool[0].dtype).expand(shape).clamp(-3, 3)

    def other(self, x):
        same = [y for y in self.pool if y.shape == x.shape]
        return self.choice([self.choice(same or [x]), self.constant(x.shape), self.number()])

    def view(self, x):
        return self.choice(VIEWS)(self, x)


CONSTANT_LINES = (
    lambda d, a, b: a + b,
    lambda d, a, b: a - b,
    lambda d, a, b: a * b,
    lambda d, a, b: d.number() - a,
    lambda d, a, b: a * d.number(),
    lambda d, a, b: -a,
    lambda d, a, b: a**2,
    lambda d, a, b: a / 3,
    lambda d, a, b: a // 3,
    lambda d, a, b: a % 3,
    lambda d, a, b: ~a,
    lambda d, a, b: a.abs() > 0.1,
    lambda d, a, b: a * 3 == b,
    lambda d, a, b: a.to(d.choice(FLOATS)).to(b.dtype),
    lambda d, a, b: a.abs().clamp(max=100).to(d.choice(DISCRETE)),
    lambda d, a, b: a.type_as(d.x()),
    lambda d, a, b: a.sum(-1, keepdim=True, dtype=d.choice([None, int, torch.int8])),
    lambda d, a, b: a.cumsum(-1, dtype=d.choice([None, int, torch.uint8])),
    lambda d, a, b: torch.where(a > b, a, d.number()),
    lambda d, a, b: torch.maximum(a, b),
    lambda d, a, b: a.clamp(-1, 0.5),
    lambda d, a, b: a.tril(),
    lambda d, a, b: (a * 10).floor(),
    lambda d, a, b: a.clone().mul_(b),
    lambda d, a, b: torch.full_like(a, d.number()),
    lambda d, a, b: torch.sqrt(torch.tensor(4.0)) * a.atan(),
)
# Each may return its argument, a view of it or a copy.
VIEWS = (
    lambda d, x: x,
    lambda d, x: x.transpose(d.axis(x), d.axis(x)),
    lambda d, x: torch.einsum("...ab->...ba", x),
    lambda d, x: x.movedim(d.axis(x), d.axis(x)),
    lambda d, x: x.reshape(d.choice([(-1,), (2, -1), (-1, 1, 2), (1, 2, -1)])),
    lambda d, x: x.flatten(d.axis(x)),
    lambda d, x: x.contiguous(),
    lambda d, x: x[..., d.randint(-3, 1) :: d.randint(1, 2)],
    lambda d, x: x.select(d.axis(x), d.randint(-1, 1)),
    lambda d, x: x.narrow(d.axis(x), d.randint(-2, 1), 2),
    lambda d, x: x[[0, -1]],
    lambda d, x: d.choice(x.chunk(2, d.axis(x))),
    lambda d, x: d.choice(x.tensor_split(2, d.axis(x))),
    lambda d, x: d.choice(x.unbind(d.axis(x))),
    lambda d, x: x.diagonal(d.randint(-1, 1), -2, -1),
    lambda d, x: x.unfold(d.axis(x), 2, 2),
    lambda d, x: x.unsqueeze(d.axis(x)),
    lambda d, x: x.squeeze(),
    lambda d, x: F.dropout(x, 0.5, training=False),
    lambda d, x: x.to(x.dtype),
    lambda d, x: x.data,
    lambda d, x: x.detach().transpose_(0, -1),
    lambda d, x: torch.atleast_3d(x),
    lambda d, x: torch.broadcast_tensors(x, x[:1])[0],
)
WRITES = (
    lambda d, x: x.clamp_(-0.5, 6),
    lambda d, x: x.add_(d.constant(x.shape), alpha=d.choice([1, 2])),
    lambda d, x: x.sub_(d.number()),
    lambda d, x: x.mul_(d.mask(x.shape)),
    lambda d, x: x.relu_(),
    lambda d, x: x.tanh_(),
    lambda d, x: x.zero_(),
    lambda d, x: x.fill_(d.number()),
    lambda d, x: x.copy_(d.constant(x.shape)),
    lambda d, x: x.copy_(x.flip(d.axis(x))),
    lambda d, x: x.masked_fill_(d.mask(x.shape), d.number()),
    lambda d, x: x.index_put_((torch.tensor([-1]),), x[:1] * 2),
    lambda d, x: x.index_put_((d.mask(x.shape).expand(x.shape),), x.new_tensor(2.0)),
    lambda d, x: x.addcmul_(x.clone(), d.real(*x.shape), value=0.5),
    lambda d, x: torch.add(x.clone(), 1, out=x),
    lambda d, x: x.tril_(d.randint(-1, 1)),
)


def masked_softmax(d, x):
    axis, hidden = d.axis(x), d.mask(x.shape)
    p = x.masked_fill(hidden, -math.inf).softmax(axis)
    empty = hidden.expand(x.shape).all(axis, keepdim=True)
    return p.masked_fill(d.choice([p.isnan(), empty]), d.choice([0, 0.5]))


def attention(d, x):
    x, size = x.tanh(), x.shape[-2]
    mask = d.choice([None, d.mask((size, size)), d.mask((size, size)).type_as(x)])
    return F.scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None and d.flag())


def written_into_a_constant(d, x):
    y = d.choice([torch.empty, torch.ones])(2, *x.shape, dtype=x.dtype)
    first = y[0]
    y[0], y[1] = x, d.number()
    return first + y


def padded(d, x):
    pads = [d.randint(-2, 2) for _ in range(d.choice([2, 4]))]
    mode = d.choice(["constant", "reflect", "replicate", "circular"])
    pads = [abs(pad) for pad in pads] if mode == "circular" else pads
    return F.pad(x, pads, mode, d.number() if mode == "constant" else None)


def convolved(d, x):
    groups = d.choice([1, x.shape[-2]])
    options = {"stride": d.randint(1, 3), "dilation": d.randint(1, 2), "groups": groups}
    options["padding"] = d.randint(0, 2)
    if d.flag():
        return F.conv1d(x, d.real(2 * groups, x.shape[-2] // groups, d.randint(1, 3)), **options)
    kernel = d.real(x.shape[-2], 1, d.randint(1, 3))
    return F.conv_transpose1d(x, kernel, output_padding=d.randint(0, 1), **options)


def pooled(d, x):
    window = d.randint(1, 3), d.randint(1, 3), d.randint(0, 1)
    if d.flag():
        return F.max_pool2d(x, *window, d.randint(1, 2), ceil_mode=d.flag())
    return F.avg_pool2d(x, *window, d.flag(), d.flag())


def reduced(d, x):
    name = d.choice(["sum", "mean", "amax", "amin", "logsumexp", "var", "norm"])
    axes = d.choice([d.axis(x), (d.axis(x),), (0, -1)])
    return getattr(x, name)(dim=axes, keepdim=d.flag())


LINES = (
    *[lambda d, x: d.view(x)] * 6,
    *[lambda d, x: d.choice(WRITES)(d, d.view(d.view(x)))] * 8,
    *[lambda d, x: x + d.other(x), lambda d, x: x - d.other(x), lambda d, x: d.other(x) - x] * 2,
    lambda d, x: x * d.constant(x.shape),
    lambda d, x: x.tanh() * d.other(x),
    lambda d, x: x / (d.constant(x.shape).abs() + 0.5),
    lambda d, x: torch.sub(x, d.other(x), alpha=d.choice([2, -0.5])),
    lambda d, x: x.tanh() ** d.constant(x.shape, 0).to(torch.uint8).clamp(max=3),
    lambda d, x: d.choice([torch.maximum, torch.minimum])(x, d.constant(x.shape)),
    lambda d, x: x.clamp(d.number(), d.choice([None, d.number()])),
    lambda d, x: torch.where(d.mask(x.shape), x, d.other(x)),
    lambda d, x: d.choice([F.relu, F.gelu, F.silu, F.elu, F.hardswish, F.softplus, F.mish])(x),
    lambda d, x: F.leaky_relu(x, d.number()),
    lambda d, x: F.celu(x.tanh(), d.choice([0.5, -2])),
    lambda d, x: F.prelu(x, d.real(d.choice([1, x.shape[1]]))),
    lambda d, x: torch.cat([x, d.constant(x.shape).expand(x.shape)], d.axis(x)),
    lambda d, x: torch.stack([x, x.roll(d.randint(-2, 2), d.axis(x))], d.axis(x)),
    lambda d, x: x.gather(-1, d.mask(x.shape).long().expand(x.shape)),
    lambda d, x: x[d.mask(x.shape).expand(x.shape)],
    lambda d, x: x.repeat_interleave(2, d.axis(x)),
    lambda d, x: x.cumsum(d.axis(x)),
    lambda d, x: x.triu(d.randint(-1, 1)) + torch.ones_like(x, dtype=torch.bool).tril(),
    lambda d, x: F.linear(x, d.real(3, x.shape[-1]), d.real(3)),
    lambda d, x: torch.einsum("...ab,...cb->...ca", x.tanh(), x),
    lambda d, x: F.layer_norm(x, x.shape[-1:], d.real(x.shape[-1]), eps=0.1),
    lambda d, x: F.interpolate(x, size=d.randint(1, 7), mode=d.choice(["nearest", "linear"])),
    lambda d, x: x.log_softmax(d.axis(x)),
    masked_softmax,
    masked_softmax,
    attention,
    written_into_a_constant,
    padded,
    padded,
    convolved,
    pooled,
    reduced,
)


class Program(nn.Module):
    """Its output joins the whole pool, so that every write shows in every view."""

    def __init__(self, seed, length=8):
        super().__init__()
        dice, numbers = random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype = dice.choice([torch.float32, torch.float64])
        edges = torch.tensor([0.1, -0.1, 0.3, 0.7, 1.0, 0.0, 1 / 3])
        for number, dtype in enumerate((*FLOATS[:4], torch.float32, *DISCRETE)):
            values = torch.cat([edges, 2 * torch.randn(16, generator=numbers)])
            if not dtype.is_floating_point:
                values = torch.randint(-128, 256, (23,), generator=numbers) % dice.choice(
                    [2, 3, 256]
                )
            values = values[torch.randperm(23, generator=numbers)]
            self.register_buffer(f"stored{number}", values.to(dtype))
        self.example = torch.randn(SHAPE, generator=numbers, dtype=self.dtype)
        self.lines = []
        while len(self.lines) < length:
            self.lines.append(dice.getrandbits(32))
            if not self._runs():
                self.lines.pop()

    def _runs(self):
        try:
            pool = self.pool(self.example)
        except RuntimeError, IndexError, TypeError, ValueError:
            return False
        last = pool[-1]
        fits = 0 < last.numel() < 400 and last.dtype in FLOATS[:2]
        return fits and all((x.abs() < 1e6).all() for x in pool)

    def pool(self, x):
        pool = [x * 1]
        for seed in self.lines:
            draw = Draw(seed, pool, list(self.buffers()))
            pool.append(draw.choice(LINES)(draw, draw.x()))
        return pool

    def forward(self, x):
        return torch.cat([y.flatten() for y in self.pool(x)])
