"""Rules for ATen's elementwise functions, reductions and sources of numbers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tenon._torch_graph import SYMBOLIC, Graph, Size, Value, rule

_FUNCTIONS = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp HardSwish Log Mish Neg Reciprocal Relu "
    "Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)
_SAME_IN_ONNX = {name.lower(): name for name in _FUNCTIONS.split()}
_COMPARISONS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_ON_BOOLEANS = {"Add": "Or", "Mul": "And", "Max": "Or", "Min": "And"}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that PyTorch computes a result of this type in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def narrowed(g: Graph, x: str, dtype: torch.dtype) -> str:
    """`x`, which is of the wide form of `dtype`, in that type."""
    return x if wide(dtype) == dtype else g.convert(x, dtype)


def _promoted(g: Graph, *operands: Any) -> list[str]:
    return [g.cast(each, g.result.dtype) for each in operands]


# ---- Functions of one tensor ----


@rule(" ".join(_SAME_IN_ONNX))
def _unary(g: Graph, x: Value) -> str:
    return g.node(_SAME_IN_ONNX[g.operator], 1, *_promoted(g, x))[0]


@rule("ceil floor round.default")
def _round(g: Graph, x: Value) -> str:
    return g.node(g.operator.capitalize(), 1, x)[0] if x.dtype.is_floating_point else x


@rule("trunc")
def _truncate(g: Graph, x: Value) -> str:
    return g.Mul(g.Sign(x), g.Floor(g.Abs(x))) if x.dtype.is_floating_point else x


@rule("rsqrt")
def _reciprocal_root(g: Graph, x: Value) -> str:
    return g.Reciprocal(g.Sqrt(*_promoted(g, x)))


@rule("log2 log10")
def _logarithm(g: Graph, x: Value) -> str:
    dtype = g.result.dtype
    natural, base = g.Log(g.cast(x, wide(dtype))), int(g.operator.removeprefix("log"))
    return narrowed(g, g.Div(natural, g.cast(math.log(base), wide(dtype))), dtype)


@rule("exp2")
def _power_of_two(g: Graph, x: Value) -> str:
    return g.Pow(*_promoted(g, 2, x))


@rule("log1p")
def _log1p(g: Graph, x: Value) -> str:
    """Near 0, where 1 + x would lose digits, 2·atanh(x / (2 + x))."""
    value, zero, half, one, two = _promoted(g, x, 0, 0.5, 1, 2)
    is_small = g.Less(g.Abs(value), half)
    small = g.Where(is_small, value, zero)
    near = g.Mul(two, g.Atanh(g.Div(small, g.Add(two, small))))
    return g.Where(is_small, near, g.Log(g.Add(one, value)))


@rule("expm1")
def _expm1(g: Graph, x: Value) -> str:
    """Near 0, where exp(x) - 1 would lose digits, 2t / (1 - t) with t = tanh(x / 2)."""
    value, zero, half, one, two = _promoted(g, x, 0, 0.5, 1, 2)
    is_small = g.Less(g.Abs(value), half)
    tangent = g.Tanh(g.Mul(g.Where(is_small, value, zero), half))
    near = g.Div(g.Mul(two, tangent), g.Sub(one, tangent))
    return g.Where(is_small, near, g.Sub(g.Exp(value), one))


@rule("isnan isinf")
def _classify(g: Graph, x: Value) -> str:
    if not x.dtype.is_floating_point:
        return g.expand(g.cast(False, torch.bool), x.shape)
    return g.IsNaN(x) if g.operator == "isnan" else g.IsInf(x)


@rule("logical_not bitwise_not")
def _not(g: Graph, x: Value) -> str:
    return g.Not(*_promoted(g, x)) if g.result.dtype == torch.bool else g.BitwiseNot(x)


# ---- Activations ----


@rule("silu")
def _silu(g: Graph, x: Value) -> str:
    return g.Mul(x, g.Sigmoid(x))


@rule("gelu")
def _gelu(g: Graph, x: Value, approximate: str = "none") -> str:
    return g.Gelu(x, approximate=approximate)


@rule("hardsigmoid")
def _hard_sigmoid(g: Graph, x: Value) -> str:
    return g.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@rule("softplus")
def _softplus(g: Graph, x: Value, beta: float = 1, threshold: float = 20) -> str:
    slope, limit = _promoted(g, beta, threshold)
    scaled = g.Mul(x, slope)
    return g.Where(g.Greater(scaled, limit), x, g.Div(g.Softplus(scaled), slope))


@rule("log_sigmoid")
def _log_sigmoid(g: Graph, x: Value) -> str:
    return g.Neg(g.Softplus(g.Neg(x)))


@rule("elu")
def _elu(g: Graph, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> str:
    scaled = g.Where(g.Greater(x, *_promoted(g, 0)), x, g.Mul(x, *_promoted(g, input_scale)))
    return g.Selu(scaled, alpha=float(alpha), gamma=float(scale))


@rule("clamp clamp_min")
def _clamp(g: Graph, x: Value, min: Any = None, max: Any = None) -> str:
    """Selections, since an element that is on a bound keeps its whole gradient."""
    (y,) = _promoted(g, x)
    for bound, is_beyond in ((min, g.Less), (max, g.Greater)):
        if bound is not None:
            (limit,) = _promoted(g, bound)
            y = g.Where(is_beyond(y, limit), limit, y)
    return y


@rule("clamp_max")
def _clamp_above(g: Graph, x: Value, max: Any) -> Any:
    return _clamp(g, x, None, max)


@rule("hardtanh")
def _hard_tanh(g: Graph, x: Value, min_val: float = -1, max_val: float = 1) -> str:
    """Unlike a clamp, this gives an element that is on a bound no gradient."""
    low, high = _promoted(g, min_val, max_val)
    return g.Where(g.LessOrEqual(x, low), low, g.Where(g.GreaterOrEqual(x, high), high, x))


# ---- Functions of two or three ----


def _loses_digits(operand: Any, dtype: torch.dtype) -> bool:
    if isinstance(operand, Value):
        return bool(operand.dtype.is_floating_point and operand.dtype != dtype)
    if isinstance(operand, SYMBOLIC):
        return True
    return not (math.frexp(operand)[0] * 256).is_integer() or not 2**-14 < abs(operand) < 2**15


def _arithmetic(g: Graph, operator: str, a: Any, b: Any) -> str:
    dtype = g.result.dtype
    if dtype == torch.bool:
        operator = _ON_BOOLEANS[operator]
    # PyTorch does not round a scalar to the 16 bits of the tensor that it meets.
    if wide(dtype) != dtype and (_loses_digits(a, dtype) or _loses_digits(b, dtype)):
        exact = g.node(operator, 1, g.cast(a, wide(dtype)), g.cast(b, wide(dtype)))[0]
        return g.convert(exact, dtype)
    return g.node(operator, 1, *_promoted(g, a, b))[0]


@rule("add sub rsub")
def _add(g: Graph, a: Any, b: Any, alpha: Any = 1) -> str:
    if g.operator == "rsub":
        a, b = b, a
    if alpha != 1:
        b = g.result.named(_arithmetic(g, "Mul", b, alpha))
    return _arithmetic(g, "Add" if g.operator == "add" else "Sub", a, b)


@rule("mul pow maximum minimum")
def _binary(g: Graph, a: Any, b: Any) -> str:
    return _arithmetic(g, g.operator[:3].capitalize(), a, b)


@rule("div")
def _divide(g: Graph, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _floor_divide(g, a, b)
    quotient = g.result.named(_arithmetic(g, "Div", a, b))
    return _truncate(g, quotient) if rounding_mode else quotient


@rule("floor_divide")
def _floor_divide(g: Graph, a: Any, b: Any) -> str:
    multiple = g.Sub(*_promoted(g, a), _remainder(g, a, b))
    quotient = g.Div(multiple, *_promoted(g, b))
    return g.Round(quotient) if g.result.dtype.is_floating_point else quotient


@rule("fmod")
def _truncated_remainder(g: Graph, a: Any, b: Any) -> str:
    return g.Mod(*_promoted(g, a, b), fmod=1)


@rule("remainder")
def _remainder(g: Graph, a: Any, b: Any) -> str:
    a, b, zero = _promoted(g, a, b, 0)
    if not g.result.dtype.is_floating_point:
        return g.Mod(a, b)
    rest = g.Mod(a, b, fmod=1)
    return g.Where(g.Less(g.Mul(rest, g.Sign(b)), zero), g.Add(rest, b), rest)


@rule("atan2")
def _angle(g: Graph, y: Value, x: Value) -> str:
    """From the ratio that is at most 1, so that neither axis divides by 0."""
    rise, run, zero, one, right_angle = _promoted(g, y, x, 0, 1, math.pi / 2)
    is_steep = g.Greater(g.Abs(rise), g.Abs(run))
    larger = g.Where(is_steep, rise, run)
    ratio = g.Div(g.Where(is_steep, run, rise), g.Where(g.Equal(larger, zero), one, larger))
    is_below = g.Or(g.Less(rise, zero), g.Less(g.Reciprocal(rise), zero))  # -0 too
    angle, quarter = g.Atan(ratio), g.Where(is_below, g.Neg(right_angle), right_angle)
    shallow = g.Where(g.Less(run, zero), g.Add(angle, g.Add(quarter, quarter)), angle)
    return g.Where(is_steep, g.Sub(quarter, angle), shallow)


@rule("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor")
def _logic(g: Graph, a: Any, b: Any) -> str:
    prefix = "" if g.result.dtype == torch.bool else "Bitwise"
    return g.node(prefix + g.operator.partition("_")[2].capitalize(), 1, *_promoted(g, a, b))[0]


def _common_type(*operands: Any) -> torch.dtype:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([0] * min(x.ndim, 1), dtype=x.dtype, device="meta")
        return x.node.pytype() if isinstance(x, SYMBOLIC) else x

    with torch._C._DisableTorchDispatch():
        return torch.result_type(*map(stand_in, operands))


@rule(" ".join(_COMPARISONS))
def _compare(g: Graph, a: Value, b: Any) -> str:
    dtype = _common_type(a, b)
    dtype = torch.uint8 if dtype == torch.bool else dtype
    truth = g.node(_COMPARISONS[g.operator], 1, g.cast(a, dtype), g.cast(b, dtype))[0]
    # LayerDrop branches on `torch.rand([]) < probability`, also where that probability is 0.
    is_uniform = any(noise.value == a and noise.draw is torch.rand for noise in g.noises)
    if is_uniform and g.operator == "lt" and isinstance(b, (int, float)) and b <= 0:
        g.known_truths[truth] = False
    return g.Not(truth) if g.operator == "ne" else truth


@rule("where.self")
def _where(g: Graph, condition: Value, a: Any, b: Any) -> str:
    return g.Where(g.cast(condition, torch.bool), *_promoted(g, a, b))


@rule("masked_fill")
def _masked_fill(g: Graph, x: Value, mask: Value, value: Any) -> Any:
    return _where(g, mask, value, x)


# ---- Reductions ----


def _axes(x: Value, dim: int | Sequence[int] | None) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [axis % x.ndim for axis in listed] if x.ndim else []


def _reduce(g: Graph, operator: str, x: str, axes: list[int], keepdim: bool) -> str:
    return g.node("Reduce" + operator, 1, x, g.sizes(axes), keepdims=keepdim)[0] if axes else x


@rule("sum mean prod")
def _total(g: Graph, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> str:
    return _reduce(g, g.operator.capitalize(), g.cast(x, g.result.dtype), _axes(x, dim), keepdim)


@rule("amax amin max.default min.default any all")
def _extreme(g: Graph, x: Value, dim: Any = None, keepdim: bool = False) -> str:
    operator = "Max" if g.operator in ("amax", "max", "any") else "Min"
    if g.operator not in ("any", "all") and x.dtype != torch.bool:
        return _reduce(g, operator, x, _axes(x, dim), keepdim)
    return g.convert(
        _reduce(g, operator, g.cast(x, torch.bool), _axes(x, dim), keepdim), g.result.dtype
    )


@rule("argmax argmin")
def _place_of_extreme(g: Graph, x: Value, dim: int | None = None, keepdim: bool = False) -> str:
    source = g.reshape(x, [math.prod(x.shape)]) if dim is None or not x.ndim else x
    find = g.ArgMax if g.operator == "argmax" else g.ArgMin
    return g.reshape(find(source, axis=dim or 0), g.result.shape)


@rule("max.dim min.dim", when=lambda x, *_, **__: x.ndim)
def _extreme_and_place(g: Graph, x: Value, dim: int, keepdim: bool = False) -> list[str]:
    """The value is gathered, so that of equal elements only the first has a gradient."""
    find = g.ArgMax if g.operator == "max" else g.ArgMin
    place = find(g.cast(x, torch.uint8) if x.dtype == torch.bool else x, axis=dim)
    pair = g.GatherElements(x, place, axis=dim), place
    return [g.reshape(each, g.result[0].shape) for each in pair]


@rule("logsumexp")
def _log_sum_exp(g: Graph, x: Value, dim: Any, keepdim: bool = False) -> str:
    return _reduce(g, "LogSumExp", g.cast(x, g.result.dtype), _axes(x, dim), keepdim)


def _root(g: Graph, x: str, degree: float, dtype: torch.dtype) -> str:
    """As in PyTorch's norms, its gradient at 0 is 0."""
    zero = g.cast(0, dtype)
    is_zero = g.Equal(x, zero)
    safe = g.Where(is_zero, g.cast(1, dtype), x)
    root = g.Sqrt(safe) if degree == 2 else g.Pow(safe, g.cast(1 / degree, dtype))
    return g.Where(is_zero, zero, root)


@rule("var.correction std.correction var_mean.correction std_mean.correction")
def _spread(
    g: Graph, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> list[str]:
    axes, dtype = _axes(x, dim), wide(x.dtype)
    values = g.cast(x, dtype)
    deviation = g.Sub(values, _reduce(g, "Mean", values, axes, True))
    count = g.cast(math.prod(x.shape[axis] for axis in axes), dtype)
    freedom = g.Relu(g.Sub(count, g.cast(1 if correction is None else correction, dtype)))
    variance = g.Div(_reduce(g, "Sum", g.Mul(deviation, deviation), axes, keepdim), freedom)
    results = [variance if g.operator.startswith("var") else _root(g, variance, 2, dtype)]
    if g.operator.endswith("mean"):
        results.append(_reduce(g, "Mean", values, axes, keepdim))
    return [narrowed(g, each, x.dtype) for each in results]


@rule("linalg_vector_norm", when=lambda x, ord=2, *_, **__: ord >= 1)
def _norm(
    g: Graph, x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    computed, axes = wide(g.result.dtype), _axes(x, dim)
    sizes = g.Abs(g.cast(x, computed))
    if ord in (1, math.inf):
        norm = _reduce(g, "Sum" if ord == 1 else "Max", sizes, axes, keepdim)
    else:
        powers = g.Pow(sizes, g.cast(ord, computed))
        norm = _root(g, _reduce(g, "Sum", powers, axes, keepdim), ord, computed)
    return narrowed(g, norm, g.result.dtype)


def _distances_result(a: Any, b: Any, *options: Any) -> Any:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty([*batch, a.shape[-2], b.shape[-2]])


@rule("cdist", when=lambda a, b, p=2, *_: p >= 1, result=_distances_result)
def _distances(g: Graph, a: Value, b: Value, p: float = 2, compute_mode: Any = None) -> Any:
    differences = g.Sub(g.Unsqueeze(a, g.sizes([-2])), g.Unsqueeze(b, g.sizes([-3])))
    return _norm(g, Value(differences, [*g.result.shape, a.shape[-1]], a.dtype), p, -1)


@rule("softmax.int _softmax log_softmax.int _log_softmax", when=lambda x, *_, **__: x.ndim)
def _softmax(g: Graph, x: Value, dim: int, dtype: Any = None) -> str:
    return (g.LogSoftmax if "log" in g.operator else g.Softmax)(*_promoted(g, x), axis=dim)


@rule("cumsum cumprod", when=lambda x, *_, **__: x.ndim)
def _running_total(g: Graph, x: Value, dim: int, dtype: Any = None) -> str:
    total = g.CumSum if g.operator == "cumsum" else g.CumProd
    return total(*_promoted(g, x), g.cast(dim, torch.int64))


def _first_in_order(g: Graph, x: Value, dim: int, is_descending: bool) -> list[str]:
    """Values and their places."""
    keys = g.cast(x, torch.uint8) if x.dtype == torch.bool else x
    count = g.sizes([g.result[0].shape[dim]])
    values, places = g.node("TopK", 2, keys, count, axis=dim, largest=int(is_descending))
    g.active.discard(places)
    return [g.convert(values, x.dtype) if x.dtype == torch.bool else values, places]


@rule("topk", when=lambda x, *_: x.ndim)
def _top(g: Graph, x: Value, k: Size, dim: int = -1, largest: bool = True, *_: bool) -> list[str]:
    return _first_in_order(g, x, dim, largest)


@rule("sort.default sort.stable", when=lambda x, *_, **__: x.ndim)
def _sort(g: Graph, x: Value, dim: int = -1, descending: bool = False, **_: Any) -> list[str]:
    return _first_in_order(g, x, dim, descending)


# ---- Sources ----


@rule("full full_like")
def _full(g: Graph, shape: Any, fill_value: Any, **options: Any) -> str:
    return g.expand(g.cast(fill_value, g.result.dtype), g.result.shape)


@rule("new_full")
def _new_full(g: Graph, like: Value, shape: Any, fill_value: Any, **options: Any) -> Any:
    return _full(g, shape, fill_value)


@rule("fill copy")
def _fill(g: Graph, like: Value, value: Any, non_blocking: bool = False) -> Any:
    if isinstance(value, Value) and value.ndim > like.ndim:
        shape = value.shape[value.ndim - like.ndim :]
        value = Value(g.reshape(value, shape), shape, value.dtype)
    return _full(g, like, value)


@rule("scalar_tensor")
def _scalar(g: Graph, value: Any, **options: Any) -> str:
    return g.cast(value, g.result.dtype)


@rule("zero zeros zeros_like new_zeros empty empty_like new_empty empty_strided empty_permuted")
def _zeros(g: Graph, *arguments: Any, **options: Any) -> Any:
    return _full(g, None, 0)


@rule("ones ones_like new_ones")
def _ones(g: Graph, *arguments: Any, **options: Any) -> Any:
    return _full(g, None, 1)


@rule("arange")
def _range(g: Graph, first: Any, end: Size | None = None, step: Any = 1, **options: Any) -> str:
    start = 0 if end is None else first
    is_whole = all(isinstance(each, (int, torch.SymInt)) for each in (start, step))
    dtype = torch.int64 if is_whole else torch.float64
    values = g.cast(Value(g.iota(g.result.shape[0]), g.result.shape, torch.int64), dtype)
    if not isinstance(step, int) or step != 1:
        values = g.Mul(values, g.cast(step, dtype))
    if not isinstance(start, int) or start != 0:
        values = g.Add(values, g.cast(start, dtype))
    return g.cast(Value(values, g.result.shape, dtype), g.result.dtype)


def _has_no_generator(*arguments: Any, generator: Any = None, **options: Any) -> bool:
    return generator is None


@rule("rand rand_like randn randn_like", when=_has_no_generator)
def _random(g: Graph, shape: Any, **options: Any) -> str:
    return g.noise(torch.randn if g.operator.startswith("randn") else torch.rand, g.result)


def _has_fixed_bounds(*arguments: Any, **options: Any) -> bool:
    return _has_no_generator(**options) and all(type(each) is int for each in arguments[:-1])


@rule("randint", when=_has_fixed_bounds)
def _random_integers(g: Graph, *arguments: Any, **options: Any) -> str:
    return g.noise(functools.partial(torch.randint, *arguments[:-1]), g.result)


@rule("randperm", when=_has_no_generator)
def _random_order(g: Graph, count: Size, **options: Any) -> str:
    return g.noise(lambda shape, **where: torch.randperm(*shape, **where), g.result)


@rule("uniform", when=_has_no_generator)
def _uniform(g: Graph, like: Value, low: float = 0, high: float = 1, **options: Any) -> str:
    width, start = _promoted(g, high - low, low)
    return g.Add(g.Mul(g.noise(torch.rand, like), width), start)


@rule("normal_functional", when=_has_no_generator)
def _normal(g: Graph, like: Value, mean: float = 0, std: float = 1, **options: Any) -> str:
    spread, centre = _promoted(g, std, mean)
    return g.Add(g.Mul(g.noise(torch.randn, like), spread), centre)


@rule("bernoulli", when=_has_no_generator)
def _bernoulli(g: Graph, x: Value, p: Any = None, **options: Any) -> str:
    chance = g.cast(x if p is None else p, torch.float32)
    draws = g.noise(torch.rand, Value("", x.shape, torch.float32))
    return g.convert(g.Less(draws, chance), x.dtype)
