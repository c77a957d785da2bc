"""PyTorch modules: operators, stock transformers, inputs, training and errors."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from readers.model_tools import Function, assert_matches_original, evaluate, kinds
from torch import nn

import tightmax as tm


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(module, *inputs, **options):
    """The graph equals the float64 module, away from the example too."""
    module = module.double().eval()
    net = tm.load(module, inputs, **options)
    x = torch.randn_like(inputs[0])
    expected = module(*(x if value is inputs[0] else value for value in inputs))
    expected = expected[0] if isinstance(expected, tuple) else expected
    torch.testing.assert_close(evaluate(net, x), expected, rtol=1e-8, atol=1e-8)
    return net


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def joined(*functions):
    """One module for many functions, since each export takes a while."""
    return Function(lambda x: torch.cat([f(x).flatten() for f in functions]))


def written_in_place(x):
    y = x * 2
    y[:, 1] = x[:, 0]
    y[0, :, 1:3] += 1
    y.view(-1)[:4].relu_()
    return y


def test_elementwise_operators():
    activations = F.relu, F.relu6, F.gelu, F.silu, F.elu, F.selu, F.celu, F.mish, F.softplus
    activations += F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.logsigmoid, F.softsign
    others = (
        lambda x: F.gelu(x, approximate="tanh") - x.tanh() * x.sigmoid() + x.erf() / x.exp(),
        lambda x: (x.abs() + 1).log() + (x**2 + 1).sqrt() + (x * x + 1).rsqrt() + x**3 + 2**x,
        lambda x: (x**2 + 1) ** 1.5 + (x**2 + 1) ** 0.3 + (x**2 + 1) ** -2 + x.expm1(),
        lambda x: 1 - torch.add(x, x.square(), alpha=3) - x.clamp(-0.5, 0.2) + x.clamp(min=0.1),
        lambda x: torch.maximum(x, x.flip(-1)) + torch.min(x, 1 - x) + F.glu(x).sum(),
        lambda x: x * torch.arange(4, dtype=x.dtype).sin() + torch.ones_like(x).tril() + x.triu(1),
    )
    assert_same(joined(*activations, *others), randn(2, 3, 4))


def test_reductions_and_products():
    vector = randn(3)
    functions = (
        lambda x: x.sum() + x.mean((0, 2)) + x.amax((0, 2)) + x.min(),
        lambda x: x.max(1).values + x.logsumexp(1) + x.prod(1) + x.var(1) + x.std(1, correction=0),
        lambda x: x.softmax(1) + x.log_softmax(0) + x.cumsum(2) + F.normalize(x, dim=-1),
        lambda x: x @ x.mT + torch.einsum("bid,bjd->bij", x, x),
        lambda x: vector @ x,
        lambda x: F.layer_norm(x, (3, 4)) + F.rms_norm(x, (4,)) + F.group_norm(x, 3),
        lambda x: F.instance_norm(x),
    )
    assert_same(joined(*functions), randn(2, 3, 4))


def test_movement():
    functions = (
        lambda x: x.permute(2, 0, 1).reshape(6, 4).t().reshape(3, 8).t(),
        lambda x: x[:, ::2, -3:],
        lambda x: x[[1, 0, 1], :, 2],
        lambda x: torch.stack(x.unbind(1), -1).roll(1, 1).repeat(1, 2, 1),
        lambda x: x.chunk(2, -1)[1] - x.split([1, 2, 1], 2)[1],
        lambda x: x[:, :1].expand(-1, 5, -1) + x.narrow(1, -1, 1),
        lambda x: F.pad(x, (1, 2, -1, 1), value=3.0),
        lambda x: F.pad(x, (2, 1), "reflect") + F.pad(x, (1, 2), "circular"),
        lambda x: F.interpolate(x, scale_factor=2),
        written_in_place,
    )
    assert_same(joined(*functions), randn(2, 3, 4))


def test_convolution_and_pooling():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    layers = [
        nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1, groups=2), norm, nn.ReLU(inplace=True), nn.PReLU(4)),
        nn.Conv2d(2, 3, (2, 3), padding="same", dilation=(1, 2)),
        nn.Conv2d(2, 3, 3, 3),
        nn.ConvTranspose2d(2, 4, 3, 2, 1, output_padding=1, groups=2),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d((3, 1)),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(2, 2, 5), nn.MaxPool1d(4), nn.AdaptiveAvgPool1d(2)),
    ]
    module = Function(
        lambda x, **layers: torch.cat([layer(x).flatten() for layer in layers.values()]),
        **{f"layer{i}": layer for i, layer in enumerate(layers)},
    )
    assert_same(module, randn(1, 2, 7, 8))


def encoder(**settings):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", **settings)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


CAUSAL = nn.Transformer.generate_square_subsequent_mask(5, dtype=torch.float64)
PADDING = torch.tensor([[False, False, False, True, True]])


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("masks", [(CAUSAL,), (CAUSAL.isinf(), PADDING), (None, PADDING)])
def test_stock_encoder_with_masks(masks):
    net = assert_same(encoder(batch_first=True), randn(1, 5, 8), *masks)
    keeps = [node.op.keep for node in net.graph.nodes if type(node.op).__name__ == "Softmax"]
    assert len(keeps) == 2 and not any(keep.all() for keep in keeps)


def test_stock_transformer_with_a_decoder():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    assert_same(model, randn(1, 4, 8), randn(1, 5, 8), None, CAUSAL)


def test_a_tensor_passed_three_times_is_one_input():
    x = randn(5, 1, 8)
    net = assert_same(nn.MultiheadAttention(8, 2), x, x, x)
    assert kinds(net).count("MatMul") == 2
    assert "Gather" not in kinds(net) and "Scale" not in kinds(net)


def test_masks_of_every_kind():
    keep = torch.rand(5, 5) > 0.4
    keep[:, 0] = True
    additive = torch.zeros(5, 5).double().masked_fill(~keep, -torch.inf)
    functions = (
        lambda x: F.scaled_dot_product_attention(x, x, x, keep),
        lambda x: F.scaled_dot_product_attention(x, x, x, additive, scale=0.3),
        lambda x: F.scaled_dot_product_attention(
            x, x[:, :1], x[:, :1], is_causal=True, enable_gqa=True
        ),
        lambda x: (x @ x.mT).masked_fill(~keep, -torch.inf).div(2).softmax(-1),
        lambda x: torch.where(keep, x @ x.mT, -torch.inf).softmax(-1),
        lambda x: (x @ x.mT + keep.double().log()).softmax(-1),
        lambda x: (x @ x.mT + (1 - keep.double()) * -1e4).softmax(-1),
    )
    net = assert_same(joined(*functions), randn(1, 2, 5, 4))
    ops = [node.op for node in net.graph.nodes if type(node.op).__name__ == "Softmax"]
    assert [op.keep is None for op in ops] == [False] * 6 + [True]


def test_a_softmax_that_is_nan_in_the_model_is_refused():
    hidden = torch.tensor([[True, True], [False, True]])
    module = Function(lambda x: x.masked_fill(hidden, -torch.inf).softmax(-1))
    with pytest.raises(tm.UnsupportedError, match="hides a whole row"):
        tm.load(module, torch.zeros(2, 2))


@pytest.mark.parametrize(
    "name", ["softmax", "stablemax", "sigsoftmax", "taylor_softmax", "spherical_softmax"]
)
def test_own_maps_as_attention(name):
    keep, weights = torch.ones(3, 3).tril().bool(), getattr(tm, name)
    module = Function(lambda x: weights(x @ x.mT) @ x + weights(x @ x.mT, where=keep) @ x)
    net = assert_same(module, randn(3, 4))
    assert name == "spherical_softmax" or kinds(net).count("Softmax") == 2


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.words = nn.Embedding(4, 8), nn.Embedding(10, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
        self.head = nn.Linear(8, 2)

    def forward(self, ids, mask):
        x = self.positions(torch.arange(4)) + self.words(ids)
        self.last = self.layer(x, src_key_padding_mask=mask)
        return {"hidden": self.last, "logits": self.head(self.last[:, 0])}


IDS, HIDDEN = torch.tensor([[0, 1, 2, 3]]), torch.tensor([[False, False, False, True]])


def test_token_ids_perturb_their_embeddings_and_the_module_is_left_alone():
    module = Tagger()
    module.head.eval()
    before = copy.deepcopy(module)
    net = tm.load(module, {"mask": HIDDEN, "ids": IDS})
    assert torch.equal(net.example, module.words(IDS)) and net.output_shape == (1, 2)
    assert_matches_original(net)
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    assert vars(module).keys() == vars(before).keys()
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.backends.mha.get_fastpath_enabled()
    expected = before.eval()(IDS, HIDDEN)["logits"].detach()
    nn.init.zeros_(module.head.weight)
    np.testing.assert_allclose(net.original(net.example.numpy()), expected, atol=1e-6)
    np.testing.assert_allclose(evaluate(net, net.example), expected, atol=1e-5)


def test_trainable_graphs_have_the_modules_gradients_and_refresh():
    module = Tagger().double().eval()
    net = tm.load(module, (IDS, HIDDEN), trainable=True)
    for ids, hidden in ((IDS, HIDDEN), (IDS + 5, HIDDEN.flip(1))):
        net = net.refresh((ids, hidden))
        parameters = list(module.parameters())
        ours = torch.autograd.grad(evaluate(net, net.example).square().sum(), parameters)
        theirs = torch.autograd.grad(module(ids, hidden)["logits"].square().sum(), parameters)
        torch.testing.assert_close(ours, theirs)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, ours, strict=True):
                parameter -= 0.1 * gradient
    with pytest.raises(tm.InputError, match="does not run"):
        net.refresh((IDS[:, :3], HIDDEN[:, :3]))


def test_choice_of_input_and_output():
    module = Function(lambda a, b: (a + 2 * b, a * b))
    net = tm.load(module, (np.ones(2), np.full(2, 3.0)), perturb=0, output=1)
    assert evaluate(net, [2.0, 5.0]).tolist() == [6, 15]
    net = tm.load(module, (torch.ones(2), torch.ones(2)), perturb=1)
    assert evaluate(net, [2.0, 5.0]).tolist() == [5, 11]
    with pytest.raises(tm.InputError, match="perturb='c'"):
        tm.load(module, (torch.ones(2), torch.ones(2)), perturb="c")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sort().values.atan(), r"atan \(layer '1'\), sort \(layer '1'\)"),
        (lambda x: x if x.sum() > 0 else -x, r"layer '1' \(Function.*control flow"),
        (lambda x: torch.where(x > 0, x, 2 * x), r"layer '1' \(gt\).*perturbed input"),
        (lambda x: F.dropout(x, 0.5), r"layer '1' \(dropout\).*at random"),
        (lambda x: x + torch.rand_like(x), r"rand_like \(layer '1'\)"),
    ],
)
def test_errors_name_the_layer(function, message):
    module = nn.Sequential(nn.Linear(2, 2), Function(function))
    with pytest.raises(tm.UnsupportedError, match=message):
        tm.load(module, torch.ones(2))
    assert module.training


def test_bad_arguments():
    with pytest.raises(tm.InputError, match="needs an example"):
        tm.load(nn.Linear(2, 2))
    with pytest.raises(tm.InputError, match="not dict"):
        tm.load({}, torch.ones(2))
    with pytest.raises(tm.InputError, match="Linear"):
        tm.load(nn.Linear(2, 2), torch.ones(3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), (False, 20), (True, 18), (True, 23)])
def test_both_onnx_exporters(dynamo, opset, tmp_path):
    module, path = Tagger().eval(), tmp_path / "tagger.onnx"
    wrapped = Function(lambda ids, mask, model: model(ids, mask)["logits"], model=module).eval()
    torch.onnx.export(
        wrapped, (IDS, HIDDEN), path, dynamo=dynamo, opset_version=opset, verbose=False
    )
    net = tm.load(path, (IDS + 3, HIDDEN))
    expected = module(IDS + 3, HIDDEN)["logits"].detach()
    np.testing.assert_allclose(evaluate(net, net.example), expected, atol=1e-5)
    assert_matches_original(net)
    assert kinds(net).count("Normalize") == 2 and kinds(net).count("Softmax") == 1


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "ViT"])
def test_hugging_face_models(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8, "hidden_dim": 8, "vocab_size": 10, "initializer_range": 0.5}
    config = getattr(transformers, f"{family}Config")(image_size=8, patch_size=4, **sizes)
    if family == "ViT":
        model = transformers.ViTForImageClassification(config)
        examples = [{"pixel_values": torch.randn(1, 3, 8, 8)}]
    else:
        model = getattr(transformers, f"{family}ForSequenceClassification")(config)
        mask = {"attention_mask": (~HIDDEN).long()}
        examples = [mask | {"input_ids": IDS}, mask | {"inputs_embeds": torch.randn(1, 4, 8)}]
    for example in examples:
        net = tm.load(model.eval(), example)
        expected = model(**example).logits.detach()
        np.testing.assert_allclose(evaluate(net, net.example), expected, atol=1e-5)
        assert_matches_original(net)
