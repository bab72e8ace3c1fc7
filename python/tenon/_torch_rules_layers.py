"""Rules for ATen's layers: products, convolutions, norms, attention, recurrences and losses."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tenon._torch_graph import Graph, Size, Value, rule
from tenon._torch_rules_math import narrowed, wide
from tenon._torch_rules_movement import flip, transpose

_REDUCTIONS = ("none", "mean", "sum")


def _like_first(x: Any, *arguments: Any, **options: Any) -> Any:
    return torch.empty_like(x)


def _autocast_type(x: Any) -> torch.dtype | None:
    """What autocast lowers to at the operator that is being traced, if it is on."""
    with torch.overrides.enable_reentrant_dispatch():
        is_on = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_on else None


def _or_filled(g: Graph, x: Value | None, number: int, shape: Sequence[Size], dtype: Any) -> str:
    return g.expand(g.cast(number, dtype), shape) if x is None else g.cast(x, dtype)


# ---- Products ----


def _linear_result(x: Any, weight: Any, bias: Any = None) -> Any:
    torch._check(
        x.shape[-1] == weight.shape[1] and x.dtype == weight.dtype,
        lambda: (
            f"a linear layer of {weight.dtype} takes {weight.shape[1]} features of that type, "
            f"but is given {int(x.shape[-1])} of {x.dtype}"
        ),
    )
    return x.new_empty([*x.shape[:-1], weight.shape[0]])


@rule("linear", when=lambda x, weight, *_, **__: weight.ndim == 2, result=_linear_result)
def _linear(g: Graph, x: Value, weight: Value, bias: Value | None = None) -> str:
    y = g.MatMul(x, transpose(g, weight))
    return y if bias is None else g.Add(y, bias)


@rule("matmul mm.default bmm.default mv dot")
def _product(g: Graph, a: Value, b: Value) -> str:
    return g.MatMul(a, b)


@rule("addmm.default baddbmm.default")
def _add_product(g: Graph, x: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> str:
    def scaled(term: str, factor: Any) -> str:
        return term if factor == 1 else g.Mul(term, g.cast(factor, a.dtype))

    y = scaled(g.MatMul(a, b), alpha)
    return y if beta == 0 else g.Add(y, scaled(x, beta))


def _has_dense_gradient(
    weight: Any, ids: Any, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False
) -> bool:
    return not (by_frequency or sparse)


@rule("embedding", when=_has_dense_gradient)
def _embedding(g: Graph, weight: Value, ids: Value, padding_idx: int = -1, *flags: bool) -> str:
    # ONNX would count a negative id from the end. One past the end fails, as it should.
    is_negative = g.Less(ids, g.cast(0, ids.dtype))
    rows = g.Gather(weight, g.Where(is_negative, g.cast(weight.shape[0], ids.dtype), ids))
    if padding_idx < 0 or weight not in g.active:
        return rows
    is_padding = g.Unsqueeze(g.Equal(ids, g.cast(padding_idx, ids.dtype)), g.sizes([-1]))
    return g.Where(is_padding, g.detach(rows), rows)


# ---- Windows ----


def _each_axis(values: Size | Sequence[Size], count: int) -> list[int]:
    listed = [int(each) for each in (values if isinstance(values, Sequence) else [values])]
    return listed * count if len(listed) == 1 else listed


class _Convolution:
    """The arguments of aten.convolution that follow its tensors."""

    def __init__(self, rank: int, *geometry: Any) -> None:
        strides, pads, dilations, self.is_transposed, extras, groups = geometry
        self.strides, self.pads, self.dilations, self.extras = (
            _each_axis(each, rank - 2) for each in (strides, pads, dilations, extras)
        )
        self.groups = int(groups)

    def spans(self, weight: Any) -> list[Size]:
        """From a window's first element to its last."""
        return [gap * (k - 1) for gap, k in zip(self.dilations, weight.shape[2:], strict=True)]


def _convolution_result(x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    c = _Convolution(x.ndim, *geometry)
    taken, given = weight.shape[1] * c.groups, weight.shape[0]
    axes = zip(x.shape[2:], c.spans(weight), c.strides, c.pads, c.extras, strict=True)
    if c.is_transposed:
        taken, given = given, taken
        sizes = [(n - 1) * step + span + 1 - 2 * pad + extra for n, span, step, pad, extra in axes]
    else:
        sizes = [(n + 2 * pad - span - 1) // step + 1 for n, span, step, pad, _ in axes]
    torch._check(
        x.shape[1] == taken,
        lambda: f"a convolution takes {taken} channels, but is given {int(x.shape[1])}",
    )
    return x.new_empty([x.shape[0], given, *sizes])


@rule("convolution", result=_convolution_result)
def _convolution(g: Graph, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> str:
    c = _Convolution(x.ndim, *geometry)
    options = {"group": c.groups, "dilations": c.dilations}
    if c.is_transposed:
        return g.Conv(_spread_out(g, x, weight, c), _turned(g, weight, c), bias or "", **options)
    return g.Conv(x, weight, bias or "", strides=c.strides, pads=c.pads * 2, **options)


def _spread_out(g: Graph, x: Value, weight: Value, c: _Convolution) -> str:
    """With zeros between and around its elements, as a transposed convolution sees it."""
    split = [*x.shape[:2], *(size for n in x.shape[2:] for size in (n, 1))]
    gaps = [0, 0, *(size for step in c.strides for size in (0, step - 1))]
    spread = g.Pad(g.reshape(x, split), g.sizes([0] * len(split) + gaps))
    sizes = [n * step for n, step in zip(x.shape[2:], c.strides, strict=True)]
    before = [span - pad for span, pad in zip(c.spans(weight), c.pads, strict=True)]
    after = [
        n + extra - step + 1 for n, extra, step in zip(before, c.extras, c.strides, strict=True)
    ]
    return g.Pad(g.reshape(spread, [*x.shape[:2], *sizes]), g.sizes([0, 0, *before, 0, 0, *after]))


def _turned(g: Graph, weight: Value, c: _Convolution) -> str:
    """With its windows reversed, and each group's input and output channels swapped."""
    taken, given, *window = weight.shape
    grouped = g.reshape(
        flip(g, weight, range(2, weight.ndim)), [c.groups, taken // c.groups, given, -1]
    )
    swapped = g.Transpose(grouped, perm=[0, 2, 1, 3])
    return g.reshape(swapped, [c.groups * given, taken // c.groups, *window])


class _Windows:
    """Those of a pool over the last `count` axes, before which the batch axis is optional."""

    def __init__(
        self,
        count: int,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> None:
        self.count, self.ceil_mode = count, ceil_mode
        self.lists = [_each_axis(x, count) for x in (kernel, stride or kernel, padding, dilation)]

    def result(self, x: Any) -> Any:
        sizes = []
        for n, kernel, stride, pad, gap in zip(x.shape[-self.count :], *self.lists, strict=True):
            slack = n + 2 * pad - gap * (kernel - 1) - 1
            last = (slack + stride - 1 if self.ceil_mode else slack) // stride
            sizes.append(last if self.ceil_mode and last * stride >= n + pad else last + 1)
        return x.new_empty([*x.shape[: -self.count], *sizes])

    def pool(self, g: Graph, operator: str, x: Value, **options: Any) -> str:
        kernel, strides, pads, dilations = self.lists
        options |= {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
        source = x if x.ndim == self.count + 2 else g.Unsqueeze(x, g.sizes([0]))
        (y,) = g.node(operator, 1, source, pads=pads * 2, ceil_mode=self.ceil_mode, **options)
        return y if source is x else g.Squeeze(y, g.sizes([0]))


def _add_pool_rules(count: int) -> None:
    @rule(f"max_pool{count}d", result=lambda x, *geometry: _Windows(count, *geometry).result(x))
    def max_pool(g: Graph, x: Value, *geometry: Any) -> str:
        return _Windows(count, *geometry).pool(g, "MaxPool", x)

    # After the kernel, stride and padding come ceil_mode, count_include_pad and another divisor.
    def averaged(geometry: Sequence[Any]) -> _Windows:
        return _Windows(count, *geometry[:3], ceil_mode=any(geometry[3:4]))  # type: ignore[misc]

    @rule(
        f"avg_pool{count}d",
        when=lambda x, *geometry: len(geometry) < 6,
        result=lambda x, *geometry: averaged(geometry).result(x),
    )
    def average_pool(g: Graph, x: Value, *geometry: Any) -> str:
        return averaged(geometry).pool(g, "AveragePool", x, count_include_pad=all(geometry[4:]))


for _count in (1, 2, 3):
    _add_pool_rules(_count)


# ---- Norms ----


@rule("layer_norm", result=_like_first)
def _layer_norm(
    g: Graph,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> str:
    dtype = x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
    operands = g.cast(x, dtype), _or_filled(g, weight, 1, shape, dtype)
    shift = "" if bias is None else g.cast(bias, dtype)
    y = g.LayerNormalization(*operands, shift, axis=-len(shape), epsilon=float(eps))
    return g.cast(Value(y, x.shape, dtype), x.dtype)


@rule("rms_norm", result=_like_first)
def _rms_norm(
    g: Graph, x: Value, shape: Sequence[Size], weight: Value | None = None, eps: Any = None
) -> str:
    dtype = wide(x.dtype)
    epsilon = float(torch.finfo(dtype).eps if eps is None else eps)
    operands = g.cast(x, dtype), _or_filled(g, weight, 1, shape, dtype)
    return narrowed(g, g.RMSNormalization(*operands, axis=-len(shape), epsilon=epsilon), x.dtype)


@rule("group_norm", result=_like_first)
def _group_norm(
    g: Graph,
    x: Value,
    groups: Size,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> str:
    dtype, channels = wide(x.dtype), x.shape[1:2]
    affine = _or_filled(g, weight, 1, channels, dtype), _or_filled(g, bias, 0, channels, dtype)
    y = g.GroupNormalization(g.cast(x, dtype), *affine, num_groups=int(groups), epsilon=float(eps))
    return narrowed(g, y, x.dtype)


@rule("batch_norm", result=_like_first)
def _batch_norm(
    g: Graph,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> str:
    dtype = wide(x.dtype)
    one, zero = (_or_filled(g, None, number, x.shape[1:2], dtype) for number in (1, 0))
    operands = x, weight or one, bias or zero
    if not training:
        return g.BatchNormalization(*operands, running_mean, running_var, epsilon=float(eps))

    # With a momentum of 0, ONNX gives the batch's own statistics. Its variance is the biased one.
    options = {"epsilon": float(eps), "momentum": 0.0, "training_mode": 1}
    y, mean, variance = g.node("BatchNormalization", 3, *operands, zero, zero, **options)
    count = math.prod([x.shape[0], *x.shape[2:]])
    unbiased = g.Mul(variance, g.Div(g.cast(count, dtype), g.cast(count - 1, dtype)))
    for running, current in ((running_mean, mean), (running_var, unbiased)):
        if running is not None:
            kept = g.Mul(g.cast(running, dtype), g.cast(1 - momentum, dtype))
            moved = g.Add(kept, g.Mul(g.detach(current), g.cast(momentum, dtype)))
            g.updates.append((running, g.cast(Value(moved, (), dtype), running.dtype)))
    return y


# ---- Dropout and attention ----


def _drop(g: Graph, x: str, probability: float) -> str:
    return g.Dropout(x, g.cast(probability, torch.float64), g.cast(True, torch.bool))


@rule("dropout", when=lambda x, p, train: train and p > 0, result=_like_first)
def _dropout(g: Graph, x: Value, p: float, train: bool) -> str:
    return _drop(g, x, p)


def _attention_result(query: Any, key: Any, value: Any, *arguments: Any, **options: Any) -> Any:
    if query.shape[-1] == value.shape[-1] and query.shape[:-3] == key.shape[:-3]:
        return torch.empty_like(query)  # Callers count on these strides, to view the result.
    heads = query.shape[-3:-2] if options.get("enable_gqa") else key.shape[-3:-2]
    batch = torch.broadcast_shapes(query.shape[:-2], (*key.shape[:-3], *heads))
    return query.new_empty([*batch, query.shape[-2], value.shape[-1]])


def _share_heads(g: Graph, x: Value, count: Size) -> Value:
    batch, (heads, *rest) = x.shape[:-3], x.shape[-3:]
    repeated = g.expand(g.Unsqueeze(x, g.sizes([-3])), [*batch, heads, count // heads, *rest])
    return Value(g.reshape(repeated, [*batch, count, *rest]), [*batch, count, *rest], x.dtype)


@rule("scaled_dot_product_attention", result=_attention_result)
def _attention(
    g: Graph,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> str:
    """Written out, since ONNX's Attention has no dropout. The compiler recognises it again."""
    if enable_gqa:
        key, value = (_share_heads(g, each, query.shape[-3]) for each in (key, value))
    dtype = wide(query.dtype)
    scores = g.cast(query.named(g.MatMul(query, transpose(g, key, -2, -1))), dtype)
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    scores = g.Mul(scores, g.cast(scale, dtype))
    zero, hidden = g.cast(0, dtype), g.cast(-math.inf, dtype)
    if is_causal:
        queries = g.Unsqueeze(g.iota(query.shape[-2]), g.sizes([1]))
        is_shown = g.LessOrEqual(g.iota(key.shape[-2]), queries)
        scores = g.Add(scores, g.Where(is_shown, zero, hidden))
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        bias = g.Where(attn_mask, zero, hidden) if is_boolean else g.cast(attn_mask, dtype)
        scores = g.Add(scores, bias)
    weights = g.Softmax(scores, axis=-1)
    if attn_mask is not None:  # a query that sees no key gives zeros
        weights = g.Where(g.IsNaN(weights), zero, weights)
    if dropout_p > 0:
        weights = _drop(g, weights, dropout_p)
    return g.MatMul(narrowed(g, weights, query.dtype), value)


# ---- Recurrent layers ----

# ONNX's operator, where its gates are among PyTorch's, and its attributes for one direction.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


def _has_no_projection(x: Any, states: Any, *arguments: Any) -> bool:
    return not isinstance(states, Sequence) or states[0].shape[-1] == states[1].shape[-1]


def _recurrence_result(x: Any, states: Any, *arguments: Any) -> Any:
    states = states if isinstance(states, Sequence) else [states]
    width = states[0].shape[-1] * (2 if arguments[-2] else 1)
    shapes = [[*x.shape[:2], width], *(state.shape for state in states)]
    return tuple(x.new_empty(shape, dtype=_autocast_type(x) or x.dtype) for shape in shapes)


@rule("lstm.input gru.input rnn_tanh.input rnn_relu.input", _has_no_projection, _recurrence_result)
def _recurrence(
    g: Graph,
    x: Value,
    states: Any,
    weights: Sequence[Value],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[str]:
    operator, gates, options = _CELLS[g.operator]
    states = [states] if isinstance(states, Value) else states
    dtype, width = g.result[0].dtype, int(states[0].shape[-1])
    directions, each = 2 if bidirectional else 1, 4 if has_biases else 2
    options = {k: v * directions if isinstance(v, list) else v for k, v in options.items()}
    options |= {"hidden_size": width, "direction": "bidirectional" if bidirectional else "forward"}

    def stacked(layer: int, kinds: Sequence[int]) -> str:
        rows = []
        for cell in range(layer * directions, (layer + 1) * directions):
            parts = [g.cast(weights[cell * each + kind], dtype) for kind in kinds]
            pieces = [g.slice(w, 0, i * width, (i + 1) * width) for w in parts for i in gates]
            rows.append(g.Unsqueeze(g.Concat(*pieces, axis=0), g.sizes([0])))
        return g.Concat(*rows, axis=0)

    def swap_batch(y: str) -> str:
        return g.Transpose(y, perm=[1, 0, 2]) if batch_first else y

    y, last_states = swap_batch(g.cast(x, dtype)), []
    for layer in range(layer_count):
        if layer and train and dropout > 0:
            y = _drop(g, y, dropout)
        start = layer * directions
        first = [g.slice(g.cast(state, dtype), 0, start, start + directions) for state in states]
        operands = stacked(layer, [0]), stacked(layer, [1]), has_biases and stacked(layer, [2, 3])
        inputs = y, *(operand or "" for operand in operands), "", *first
        y, *last = g.node(operator, 1 + len(states), *inputs, **options)
        y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), g.sizes([0, 0, directions * width]))
        last_states.append(last)
    return [
        swap_batch(y),
        *(g.Concat(*layers, axis=0) for layers in zip(*last_states, strict=True)),
    ]


# ---- Losses ----


def _has_class_labels(scores: Any, labels: Any, *arguments: Any) -> bool:
    return not labels.dtype.is_floating_point


def _loss_result(scores: Any, labels: Any, weight: Any = None, reduction: int = 1, *_: Any) -> Any:
    shape = labels.shape if _REDUCTIONS[reduction] == "none" else []
    return scores.new_empty(shape, dtype=torch.float32 if _autocast_type(scores) else scores.dtype)


@rule("cross_entropy_loss nll_loss_nd nll_loss", when=_has_class_labels, result=_loss_result)
def _class_loss(
    g: Graph,
    scores: Value,
    labels: Value,
    weight: Value | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> str:
    dtype = g.result.dtype
    operands = [g.cast(scores, dtype), g.cast(labels, torch.int64)]
    if scores.ndim == 1:
        operands = [g.Unsqueeze(operands[0], g.sizes([0])), g.reshape(operands[1], [1])]
    operands += [] if weight is None else [g.cast(weight, dtype)]
    loss = g.NegativeLogLikelihoodLoss if "nll" in g.operator else g.SoftmaxCrossEntropyLoss
    options = {"reduction": _REDUCTIONS[reduction], "ignore_index": int(ignore_index)}
    if label_smoothing:
        # Each class's loss takes in a share of the mean loss over the classes.
        own, mixed = g.LogSoftmax(operands[0], axis=1), g.cast(label_smoothing, dtype)
        rest = [1] * max(scores.ndim - 2, 0)
        factors = g.reshape(_or_filled(g, weight, 1, [1], dtype), [-1, *rest])
        weighted = g.Mul(own, factors)
        mean = g.ReduceMean(weighted, g.sizes([1]))
        smoothed = g.Add(g.Mul(weighted, g.cast(1 - label_smoothing, dtype)), g.Mul(mean, mixed))
        y = _smoothed_loss(g, smoothed, operands[1:], options)
    else:
        y = loss(*operands, **options)
    return g.reshape(y, g.result.shape) if scores.ndim == 1 else y


def _smoothed_loss(g: Graph, weighted: str, labels: list[str], options: dict[str, Any]) -> str:
    """`labels` has the classes' weights too, if any. Only a mean's divisor still lacks those."""
    if options["reduction"] != "mean" or len(labels) == 1:
        return g.NegativeLogLikelihoodLoss(weighted, labels[0], **options)
    options = options | {"reduction": "sum"}
    units = g.Expand(g.cast(-1, g.result.dtype), g.Shape(weighted))
    total = g.NegativeLogLikelihoodLoss(weighted, labels[0], **options)
    return g.Div(total, g.NegativeLogLikelihoodLoss(units, *labels, **options))


@rule("binary_cross_entropy")
def _binary_loss(
    g: Graph, chance: Value, target: Value, weight: Value | None = None, reduction: int = 1
) -> str:
    """PyTorch bounds the logarithms and the gradient, so that chances of 0 and 1 give no NaN."""
    dtype = wide(chance.dtype)
    given, wanted, one, least = (g.cast(x, dtype) for x in (chance, target, 1, -100))
    p = g.detach(given)
    if_true, if_false = g.Max(g.Log(p), least), g.Max(g.Log(g.Sub(one, p)), least)
    y = g.Sub(g.Mul(g.Sub(wanted, one), if_false), g.Mul(wanted, if_true))
    spread = g.Max(g.Mul(p, g.Sub(one, p)), g.cast(1e-12, dtype))
    y = g.Add(y, g.Mul(g.Sub(given, p), g.Div(g.Sub(p, g.detach(wanted)), spread)))
    y = y if weight is None else g.Mul(y, g.cast(weight, dtype))
    if _REDUCTIONS[reduction] != "none":
        y = (g.ReduceMean if _REDUCTIONS[reduction] == "mean" else g.ReduceSum)(y, keepdims=0)
    return narrowed(g, y, chance.dtype)
