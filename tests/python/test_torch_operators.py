"""Each rule of the tracer gives PyTorch's values and gradients, also at sizes it has not seen."""

import pytest

pytestmark = pytest.mark.slow

# Formulas of x and y, which are [batch, length, 6], and ids, which is [batch, length] below 6.
FORMULAS = {
    "functions": """[f(x) for f in (T.abs, T.asinh, T.atan, T.cos, T.cosh, T.erf, T.exp, T.neg,
        T.reciprocal, T.sigmoid, T.sign, T.sin, T.sinh, T.tan, T.tanh, T.ceil, T.floor, T.round,
        T.trunc, T.expm1, T.square, T.isnan, T.isinf, T.isfinite)], T.expm1(x * 1e-6) * 1e6""",
    "domains": """[f(x.sigmoid()) for f in (T.acos, T.asin, T.atanh, T.log, T.log2, T.log10,
        T.log1p, T.sqrt, T.rsqrt)], T.acosh(x * x + 2), T.log1p(x * 1e-6) * 1e6, ids.sqrt()""",
    "activations": """[f(x * 3) for f in (F.relu, F.relu6, F.silu, F.gelu, F.mish, F.hardswish,
        F.hardsigmoid, F.softplus, F.logsigmoid, F.elu, F.selu, F.leaky_relu, F.softsign, F.glu,
        F.hardtanh)], F.gelu(x, approximate="tanh"), F.softplus(x, 3, 2), F.celu(x, 2.0),
        F.prelu(x, y[0, 0, :1])""",
    "bounds": """[f(x - x.detach() + ids[..., None]) for f in (T.relu, lambda z: z.clamp(1, 4),
        lambda z: F.hardtanh(z, 1, 4), lambda z: z.clamp_max(2), lambda z: z.maximum(z * 0 + 2))],
        x.clamp(y, y + 1), x.minimum(y)""",
    "arithmetic": """x + y, T.sub(x, y, alpha=3), 2 - x, x * ids[..., None], x / y, ids / 4, x**3,
        2**x, x.abs() ** y, ids**2, (ids - 3) // 2, (ids - 3) % 4, x % -0.7, x.fmod(0.7),
        x.detach() // 0.3,
        T.div(ids - 3, 2, rounding_mode="trunc"), T.addcmul(x, x, y), T.lerp(x, y, 0.3)""",
    "logic": """x < y, x >= 0, ids == 2, ids != 2, ids <= 2.5, ~(x > y), (x > 0) & (y > 0),
        (x > 0) | (y > 0), (x > 0) + (y > 0), ids ^ 5, ~ids, T.logical_not(ids), (x > 0) > (y > 0),
        T.where(x > 0, y, 0.5), x.masked_fill(y > 0, -9)""",
    "reductions": """x.sum(), x.mean((0, -1), keepdim=True), x.prod(-1), (x > 0).sum(1), x.amax(1),
        x.min(), *x.max(1), *x.min(-1, keepdim=True), x.argmax(), x.argmin(1), (x > 1).any(-1),
        (x > -1).all(), x.logsumexp(1), x.var(1), x.std((0, 1), correction=0), x.cumsum(1),
        ids.cumsum(-1), x.cumprod(2), x.softmax(1), x.log_softmax(-1)""",
    "norms": """x.norm(dim=1), x.norm(1), x.norm(3, -1), x.norm(T.inf, 0), (x * 0).norm(),
        F.normalize(x, dim=-1), F.cosine_similarity(x, y, -1), F.layer_norm(x, [6]),
        F.layer_norm(x, [6], y[0, 0], y[0, 1], 0.1), F.rms_norm(x, [6], y[0, 0]),
        F.group_norm(x.mT, 2, y[0, 0], y[0, 1]), F.instance_norm(x.mT)""",
    "sorting": """*x.topk(3), *x.topk(2, 1, largest=False), *ids.sort(stable=True),
        x.argsort(1, True), *(x > 0).sort(stable=True)""",
    "sources": """T.arange(x.shape[1]), T.arange(1, x.shape[0] * 2, 0.5), T.full_like(ids, 3),
        x.new_full((2, x.shape[0]), x.shape[1]), T.ones(x.shape[:2]), T.eye(3), T.tensor([1.5, 2]),
        x / x.shape[1], x[:, : (x.shape[1] - 9) // 2], T.linspace(0, 1, 5), F.one_hot(ids, 6)""",
    "noise": """x + T.randn_like(x), x * T.rand(x.shape[0], 1, 1), T.empty_like(x).uniform_(2, 3),
        T.empty(3).normal_(1, 2), T.randint(2, 9, x.shape), x[:, T.randperm(x.shape[1])]""",
    "views": """x.view(-1, 3), x.permute(2, 0, 1).flatten(1), x[0].T, x[:, None, -1, 1::2],
        x.unflatten(2, (2, 3)), x[:1].expand(4, -1, -1), x.split(4, -1), x.chunk(3, 2),
        x.unbind(-1), x[:, :3].diagonal(1, 1, 2), x[:, :3].diagonal(-1, 1, 2), x.unfold(2, 3, 2)""",
    "copies": """T.cat([x, ids[..., None], T.tensor([])], -1), T.stack([x, y], 1), x.flip(1, 2),
        x.repeat(2, 1, 2, 1), x.roll(2, -1), F.pad(x, (1, -2, 0, 3), value=2), x.tril(1), x.triu(),
        F.pad(x, (2, 1), "reflect"), x.repeat_interleave(2, 1), x.double(), x.long(), ids.diff()""",
    "indexing": """x[0, 0][ids], x[:, :, ids[0]], x[ids % 2, ids % 3], x[ids % 2, :, ids],
        x[:, ids % 3, -ids], x.index_select(2, ids[0]), x.gather(2, ids[..., None]),
        x.scatter(2, ids[..., None], y[..., :1]), x.scatter(2, ids[..., None], 3.0),
        x.scatter_add(1, ids[..., None] % 3, y[..., :1]), x.index_add(2, ids[0, :3], y[..., :3]),
        F.embedding(ids, x[0, :3].T, padding_idx=2)""",
    "masks": """x[ids > 2], x[x > 0].mean(), (ids > 2).nonzero(), x[:, ids[0] > 1] * 2,
        x.masked_select(y[0] > 0), x.masked_scatter(ids[..., None] > 2, y)""",
    "products": """x @ y.mT, x @ y[0, 0], x[0, 0].dot(y[0, 0]), F.linear(x, y[0, :3], y[1, 0, :3]),
        T.baddbmm(x[..., :1], x, y.mT, beta=2, alpha=3), T.einsum("bic,bjc->ij", x, y),
        T.outer(x[0, 0], y[0, 0])""",
    "windows": """F.conv1d(x.mT, y[0, :3].reshape(2, 3, 3), y[1, 0, :2], 2, 1, groups=2),
        F.conv2d(x[:, None], y[0, :3].view(2, 1, 3, 3), padding="same", dilation=2),
        F.max_pool1d(x.mT, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool1d(x, 2),
        F.avg_pool2d(x[None], 3, 2, 1, False, False), F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool1d(x, 4), F.max_pool2d(x - x.detach(), 2)""",
    "transposed": """F.conv_transpose1d(x.mT, y[0, :4].reshape(6, 2, 2), y[1, 0, :4], 3, 2, 1, 2),
        F.conv_transpose2d(x[:, None], y[0, :3].view(1, 2, 3, 3), None, (2, 1), dilation=2)""",
    "statistics": """T.var_mean(x, 1), T.std_mean(x), T.cdist(x, y), T.cdist(x[0], y, 1), x.exp2(),
        x.atan2(y), x.atan2(y * 0), T.atan2(x * 0, y)""",
    "resizing": """F.interpolate(x, scale_factor=2), F.pixel_shuffle(x.mT[:, :4, None], 2),
        F.interpolate(x[None, :, :3], (5, 4), mode="bilinear")""",
    "attention": """A(x, y, y), A(x, y, y[..., :2], is_causal=True, scale=0.3),
        A(x, y, x, (ids > 1)[:, None] & (ids < 5)[..., None]), A(x, y, y, x[:, None, :, 0]),
        A(T.stack([x, y, -x, -y], 1), T.stack([y, x], 1), T.stack([x, y], 1), enable_gqa=True)""",
    "losses": """F.cross_entropy(x.mT, ids), F.cross_entropy(x[0, 0], ids[0, 0]),
        F.cross_entropy(x[0], ids[0], y[0, 0].detach().abs(), ignore_index=2, reduction="none"),
        F.cross_entropy(x.mT, ids, y[0, 0].detach().abs(), ignore_index=2, label_smoothing=0.1),
        F.cross_entropy(x[0], ids[0], label_smoothing=0.1, reduction="none"),
        F.binary_cross_entropy((x.sign() * 200).sigmoid(), (ids[..., None] < x).float()),
        F.cross_entropy(x[0], y[0].softmax(1)),
        F.nll_loss(x[0], ids[0], reduction="sum"), F.mse_loss(x, y), F.l1_loss(x, y),
        F.smooth_l1_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()),
        F.kl_div(x.log_softmax(2), y.softmax(2), reduction="batchmean")""",
}

# Statements that change z, which starts as x * 2, and may set `view`.
CHANGES = {
    "whole": "view = z.mT[:, 1]; z += y; z.masked_fill_(y > 1, 3); z.relu_()",
    "slices": "view = z[0]; z[:, 1:-1] = y[:, 2:]; z[..., -1] *= 3; z[1, :2].zero_(); z[:, 9:] = 1",
    "reshaped": "z.view(-1)[3:5] = 7; z.mT[:, 0] += y[..., 0]; view = z[0].unsqueeze_(0)",
    "strided": "z[..., ::2] = y[..., :3]; z.permute(2, 0, 1)[1] = 5; z.narrow(2, 4, 2).fill_(2)",
    "indexed": "z[ids > 3] = 0; z[:, T.arange(2), ids[0, :2]] = y[0, 0, :2]; z[y > 1] += 1",
    "accumulated": "z.index_put_((ids % 2,), y[0], accumulate=True)",
    "unseen": "z.data.add_(y); z.detach()[0].mul_(2); view = z * y.detach()",
    "no_grad": "with T.no_grad():\n z.clamp_(-1, 1); view = y * 2\nview = view * z + y",
}


def check(function, device):
    import torch

    from torch_checks import Formula, assert_same, twins

    pair = twins(Formula(function), device)
    for batch, length in [(2, 5), (3, 7)]:
        torch.manual_seed(length)
        x, y = torch.randn(2, batch, length, 6)
        assert_same(*pair, x, y, torch.randint(6, (batch, length)))


def names(x, y, ids):
    import torch

    functional = torch.nn.functional
    attention = functional.scaled_dot_product_attention
    return {"T": torch, "F": functional, "A": attention, "x": x, "y": y, "ids": ids}


@pytest.mark.parametrize("name", FORMULAS)
def test_torch_formula(name, device):
    check(lambda _, *inputs: eval(f"({FORMULAS[name]})", names(*inputs)), device)


@pytest.mark.parametrize("name", CHANGES)
def test_torch_change_in_place(name, device):
    def change(_, x, y, ids):
        scope = names(x, y, ids) | {"z": x * 2, "view": y}
        exec(CHANGES[name], scope)
        return scope["z"], scope["view"]

    check(change, device)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("GRU", {"bias": False}),
        ("GRU", {"bidirectional": True}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
def test_torch_recurrent_layer_serves_every_length(kind, options, device):
    import torch

    import tenon
    from torch_checks import assert_same, twins

    eager, wrapped = twins(getattr(torch.nn, kind)(6, 4, **options), device)
    for shape in [(2, 5, 6), (7, 3, 6)]:
        assert_same(eager, wrapped, torch.randn(shape))
    assert tenon.torch.export_count(wrapped) == 1


def test_torch_transformer_layer(device):
    import torch

    from torch_checks import Formula, assert_close, assert_same, twins

    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = Formula(lambda m, x, pads: m.layer(x, src_key_padding_mask=pads), layer=layer)
    eager, wrapped = twins(model, device)
    inputs = torch.randn(3, 5, 8), torch.arange(5) > torch.tensor([[4], [2], [1]])
    assert_same(eager, wrapped, *inputs)
    with torch.no_grad():
        assert_close(wrapped.eval()(*inputs), eager.eval()(*inputs))
