"""tenon.torch.Module behaves as the module that it wraps. Eager PyTorch is the oracle."""

import copy
import functools
import inspect
import pickle
import random
import subprocess
import sys
import weakref

import pytest

import tenon

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _import_torch():
    """Importing it when the tests are collected would load its libraries into every run."""
    global torch, nn, functional, Formula, assert_close, assert_same, gradients_of, twins
    import torch
    from torch import nn
    from torch.nn import functional

    from torch_checks import Formula, assert_close, assert_same, gradients_of, twins


@pytest.fixture(autouse=True)
def _seed(_import_torch):
    torch.manual_seed(0)


def perceptron(depth=2):
    return nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(4, 4), nn.Tanh())))


def weight():
    return nn.Parameter(torch.randn(4))


def two_heads():
    def heads(m, x):
        hidden = m.body(x)
        return m.left(hidden).exp(), m.right(hidden)

    layers = {name: nn.Linear(4, 4) for name in ("left", "right", "unused")}
    return Formula(heads, body=perceptron(), **layers)


def assert_same_use(pair, use):
    """`use` takes a module. Its result and the gradients that it leaves must agree."""
    results = []
    for module in pair:
        module.zero_grad()
        torch.manual_seed(1)
        results.append((use(module), gradients_of(module)))
    assert_close(results[1], results[0])


# ---- The module ----


def test_torch_is_imported_only_on_demand():
    check = "import sys, tenon; assert 'torch' not in sys.modules; sys.modules['torch'] = None\n"
    result = subprocess.run([sys.executable, "-c", check + "tenon.torch"], capture_output=True)
    assert b"tenon.Error: this needs the package torch" in result.stderr


def test_torch_wrapper_shares_everything(device):
    eager = perceptron()
    wrapped = tenon.torch.Module(eager, device=device)
    assert isinstance(wrapped, tenon.torch.Module) and isinstance(wrapped, nn.Sequential)
    assert tenon.torch.unwrap(wrapped) is eager and wrapped[0] is eager[0] and len(wrapped[1:]) == 3
    assert dict(wrapped.named_parameters()) == dict(eager.named_parameters())
    assert list(wrapped.state_dict()) == list(eager.state_dict())
    assert inspect.signature(wrapped.forward) == inspect.signature(eager.forward)
    assert wrapped.eval() is wrapped and not eager.training

    x = torch.randn(3, 4)
    changes = [
        lambda: wrapped.load_state_dict(perceptron().state_dict()),
        lambda: wrapped.load_state_dict(perceptron().state_dict(), assign=True),
        lambda: eager[0].weight.data.mul_(2),
    ]
    for change in changes:
        change()
        assert_close(wrapped(x), eager(x))
    assert tenon.torch.export_count(wrapped) == 1
    assert_close(wrapped.to(torch.float64)(x.double()), eager(x.double()), 1e-14)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_torch_wrapper_can_be_copied(duplicate, device):
    wrapped, x = tenon.torch.Module(perceptron(), device=device), torch.randn(3, 4)
    expected, other = wrapped(x), duplicate(wrapped)
    wrapped[0].weight.data.zero_()
    assert_close(other(x), expected)
    assert tenon.torch.export_count(other) == 1


def test_torch_forward_can_be_replaced_and_wrappers_nest(device):
    eager, x = perceptron(), torch.randn(3, 4)
    wrapped = tenon.torch.Module(eager, device=device)
    outer = tenon.torch.Module(nn.Sequential(wrapped, nn.ReLU()), device=device)
    assert_close(outer(x), eager(x).relu())
    forward = wrapped.forward
    wrapped.forward = lambda x: forward(x) * 2
    assert_close(wrapped(x), eager(x) * 2)


@pytest.mark.parametrize("options", [{"recompute": "all"}, {"threads": 0}, {"device": "abacus"}])
def test_torch_bad_option_is_refused_at_once(options):
    with pytest.raises(tenon.Error):
        tenon.torch.Module(perceptron(), **options)


@pytest.mark.parametrize("make", [lambda: nn.LazyLinear(3), lambda: torch.sin])
def test_torch_only_a_finished_module_can_be_wrapped(make):
    with pytest.raises(tenon.InvalidArgumentError):
        tenon.torch.Module(make())


# ---- Calls ----


def test_torch_module_needs_no_input(device):
    model = Formula(lambda _: (torch.arange(3), functional.dropout(torch.ones(4), 1.0)))
    assert_same(*twins(model, device))


def test_torch_arguments_and_results_keep_their_structure(device):
    def forward(m, batch, *, scale=1.0, offsets=None):
        y = batch.pop("x") * m.weight * scale
        y = y if offsets is None else y + offsets[0] + offsets[1]
        return {"y": y, "again": [y, None, 3], "rows": y.shape[0] * 2, "weight": m.weight}

    pair = twins(Formula(forward, weight=weight()), device)
    for rows, options in [(3, {}), (5, {}), (3, {"scale": 2.0}), (3, {"offsets": (weight(), 1)})]:

        def use(module, rows=rows, options=options):
            batch = {"x": torch.randn(rows, 4), "kept": 1}
            result = module(batch, **options)
            result["y"].sum().backward()
            assert result["again"][0] is result["y"] and result["weight"] is module.weight
            assert batch == {"kept": 1}
            return result

        assert_same_use(pair, use)
    assert tenon.torch.export_count(pair[1]) == 3


def test_torch_export_is_repeated_only_where_the_sizes_demand_it(device):
    model = Formula(lambda m, x: x * m.weight if x.shape[0] < 8 else x + m.weight, weight=weight())
    eager, wrapped = twins(model, device)
    for rows, count in [(3, 1), (7, 1), (9, 2), (20, 2), (1, 3), (0, 4), (5, 4)]:
        assert_same(eager, wrapped, torch.randn(rows, 4))
        assert tenon.torch.export_count(wrapped) == count


def test_torch_export_follows_the_module(device):
    model = Formula(lambda m, x: m.body(x) * m.scale * (1 + m.training), body=perceptron(), scale=2)
    pair = twins(model, device)
    changes = [
        (lambda m: None, 1),
        (lambda m: setattr(m, "never_read", 3), 1),
        (lambda m: setattr(m, "scale", 3), 2),
        (lambda m: m.eval(), 3),
        (lambda m: m.train(), 3),
        (lambda m: m.body.append(nn.Sigmoid()), 4),
        (lambda m: m.body[0].bias.requires_grad_(False), 5),
        (lambda m: setattr(m.body[2], "weight", m.body[0].weight), 6),
    ]
    for change, count in changes:
        for module in pair:
            change(module)
        assert_same(*pair, torch.randn(3, 4))
        assert tenon.torch.export_count(pair[1]) == count


def test_torch_endless_exports_are_reported(device):
    wrapped = tenon.torch.Module(Formula(lambda m, x: x * m.step), device=device)
    with pytest.warns(RuntimeWarning, match="exported 16 times, now for a change of step"):
        for wrapped.step in range(17):
            assert wrapped(torch.ones(())) == wrapped.step


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_torch_runs_without_gradients(mode, device):
    eager, wrapped = twins(perceptron(), device)
    with getattr(torch, mode)():
        x = torch.randn(3, 4)
        assert not wrapped(x).requires_grad
        assert_close(wrapped(x), eager(x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_torch_autocast_gives_eager_types(dtype, device):
    def forward(m, x, labels):
        scores = m.body(functional.scaled_dot_product_attention(x, x, x)).flatten(0, 1)
        with torch.autocast("cpu", enabled=False):
            exact = m.body(x)
        pairs = torch.einsum("bic,bjc->bij", x, x)
        return exact, scores, pairs, functional.cross_entropy(scores, labels.flatten())

    eager, wrapped = twins(Formula(forward, body=perceptron()), device)
    inputs = torch.randn(2, 5, 4), torch.randint(4, (2, 5))
    with torch.autocast("cpu", getattr(torch, dtype)):
        assert_same(eager, wrapped, *inputs, tolerance=8 * torch.finfo(getattr(torch, dtype)).eps)
        assert_close(wrapped(*inputs)[0], eager(*inputs)[0])
    assert_same(eager, wrapped, *inputs)


# ---- Backward passes ----


def two_forwards(module):
    first, second = module(torch.randn(3, 4))[0], module(torch.randn(5, 4))[0]
    (first.sum() * second.sum()).backward()


def each_head_in_turn(module):
    gradients = []
    for heads in [[1], [0], [0, 1]]:
        module.zero_grad()
        outputs = module(torch.randn(3, 4))
        sum(outputs[head].sum() for head in heads).backward()
        gradients.append(gradients_of(module))
    return gradients


def retained_graph(module):
    left, right = module(torch.randn(3, 4))
    left.sum().backward(retain_graph=True)
    left.square().sum().backward(retain_graph=True)
    right.sum().backward()


def changed_output(module):
    left, right = module(torch.randn(3, 4))
    (right.relu_().sum() + left.sum()).backward()


def some_gradients(module):
    x = torch.randn(4, 3).T.requires_grad_()
    loss = module(x)[0].sum()
    last = torch.autograd.grad(loss, module.left.bias, retain_graph=True)
    return last, torch.autograd.grad(loss, [x, module.unused.bias], allow_unused=True)


def hooks_on_parameters(module):
    handles = [each.register_hook(lambda x: x * 2) for each in module.parameters()]
    for head in range(2):  # The hooks of the other head must not be called.
        module(torch.randn(3, 4))[head].sum().backward()
    for handle in handles:
        handle.remove()


def checkpointed_from_outside(module):
    x = torch.randn(3, 4)
    torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)[0].sum().backward()


@pytest.fixture(scope="module")
def headed_pair(_import_torch, device):
    return twins(two_heads(), device)


@pytest.mark.parametrize(
    "use",
    [
        two_forwards,
        each_head_in_turn,
        retained_graph,
        changed_output,
        some_gradients,
        hooks_on_parameters,
        checkpointed_from_outside,
    ],
)
def test_torch_backward(use, headed_pair):
    assert_same_use(headed_pair, use)


def test_torch_flat_function_gives_zeros_and_a_detached_one_nothing(device):
    model = Formula(lambda m, x: x * m.flat.round() * m.cut.detach(), flat=weight(), cut=weight())
    assert_same(*twins(model, device), torch.randn(4))


def test_torch_output_that_the_backward_pass_reads_may_change(device):
    wrapped, x = tenon.torch.Module(Formula(lambda _, x: x.exp()), device=device), weight()
    wrapped(x).add_(1).sum().backward()
    assert_close(x.grad, x.exp().detach())


def test_torch_misused_backward_is_refused(device):
    wrapped, x = tenon.torch.Module(perceptron(), device=device), torch.randn(3, 4)
    for changed in (x, wrapped[2].weight):
        loss = wrapped(x).sum()
        with torch.no_grad():
            changed.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    loss = wrapped(x).sum()
    with pytest.raises(tenon.Error, match="create_graph"):
        loss.backward(create_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_torch_tape_ends_with_the_backward_pass_or_the_outputs(device, monkeypatch):
    from tenon._gradients import Tape

    tapes, start = weakref.WeakSet(), Tape.__init__
    monkeypatch.setattr(Tape, "__init__", lambda *each: tapes.add(each[0]) or start(*each))
    wrapped, x = tenon.torch.Module(perceptron(), device=device), torch.randn(3, 4)
    for end in [torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, wrapped[2].bias)]:
        loss = wrapped(x).sum()
        assert len(tapes) == 1
        end(loss)
        assert not tapes
    wrapped(x)
    assert not tapes


@pytest.mark.parametrize("recompute", ["cheap", "blocks"])
def test_torch_hooks_fire_between_segments(recompute, device, monkeypatch):
    """They may also update their parameters there, as an optimizer in the backward pass does."""
    from tenon._gradients import Tape

    events, backward = [], Tape.backward
    monkeypatch.setattr(Tape, "backward", lambda *each: events.append("run") or backward(*each))

    def update(layer, parameter):
        events.append(layer)
        parameter.detach().zero_()

    eager, wrapped = twins(perceptron(8), device, recompute=recompute)
    for name, parameter in wrapped.named_parameters():
        parameter.register_post_accumulate_grad_hook(
            functools.partial(update, name.partition(".")[0])
        )
    assert_same(eager, wrapped, torch.randn(3, 4))
    segments = [each.split() for each in " ".join(events).split("run")[1:]]
    assert len(segments) == 4 and all(segments)
    assert "14" in segments[0] and "0" in segments[-1]


# ---- What exporters tend to lose ----


def test_torch_dropout_follows_the_seed_and_the_mode(device):
    wrapped = tenon.torch.Module(nn.Dropout(0.25), device=device)
    x = torch.ones(4000, requires_grad=True)
    torch.manual_seed(5)
    first, second = wrapped(x), wrapped(x)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs((first == 0).sum() - 1000) < 120 and not first.equal(second)
    for _ in range(2):  # The second runs the forward pass again.
        assert_close(torch.autograd.grad(first.sum(), x, retain_graph=True)[0], first)
    torch.manual_seed(5)
    with torch.no_grad():
        assert wrapped(x).equal(first) and wrapped(x).equal(second)
    assert wrapped.eval()(x).equal(x)


def test_torch_whole_channels_are_dropped_anew_at_each_call(device):
    wrapped = tenon.torch.Module(nn.Dropout2d(0.25, inplace=True), device=device)
    first, second = (wrapped(torch.ones(40, 100, 2, 3)) for _ in range(2))
    assert first.equal(first[..., :1, :1].expand_as(first)) and not first.equal(second)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs((first[..., 0, 0] == 0).sum() - 1000) < 120


def test_torch_attention_drops_its_weights(device):
    attend = functional.scaled_dot_product_attention
    model = Formula(lambda _, q, k, v: attend(q, k, v, dropout_p=0.5))
    q, k = (each.requires_grad_() for each in torch.randn(2, 2, 3, 16, 16).unbind())
    weights = tenon.torch.Module(model, device=device)(q, k, torch.eye(16).expand(2, 3, -1, -1))
    expected = (q @ k.mT / 4).softmax(-1) * (weights != 0) * 2
    assert 0.4 < (weights == 0).float().mean() < 0.6
    results = [(y, torch.autograd.grad(y.square().sum(), [q, k])) for y in (weights, expected)]
    assert_close(*results)


def test_torch_buffers_and_attributes_change_as_in_eager(device):
    def forward(m, x):
        y = m.norms(m.spectral(x).mT).mT
        m.total = m.total + y.detach().abs().sum()
        m.scale.mul_(0.9)
        m.penalty = y.square().mean()
        return y * m.scale.clone()

    norms = nn.Sequential(
        nn.BatchNorm1d(4, momentum=0.3), nn.InstanceNorm1d(4, 1e-5, 0.2, True, True)
    )
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4, bias=False))
    members = {"total": torch.zeros(()), "scale": torch.ones(4), "spectral": spectral}
    pair = twins(Formula(forward, norms=norms, **members), device)

    def use(module):
        first = module(torch.randn(3, 5, 4)).sin().sum()
        second = module(torch.randn(2, 7, 4)).sin().sum()
        (first + second + module.penalty).backward()
        return list(module.buffers()), module.norms[1].weight.grad

    for is_training in [True, False]:
        eager, wrapped = (use(torch.manual_seed(1) and m.train(is_training)) for m in pair)
        assert_close(wrapped, eager, 1e-4)
    assert pair[1].norms[0].num_batches_tracked == 2


def test_torch_argument_changes_in_place(device):
    def use(module):
        start = torch.randn(3, 4, requires_grad=True)
        x = start * 2
        (module(x).sum() + x.sum()).backward()
        return x, start.grad

    assert_same_use(twins(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)), device), use)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_checkpointed_blocks_keep_their_gradients(reentrant, device):
    def forward(m, x):
        return torch.utils.checkpoint.checkpoint(m.body, x, use_reentrant=reentrant)

    assert_same(*twins(Formula(forward, body=perceptron()), device), torch.randn(3, 4))


def test_torch_forward_hooks(device):
    pair, x, seen = twins(perceptron(), device), torch.randn(3, 4), []
    pair[1].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    assert_same(*pair, x)
    for module in pair:
        module[0].register_forward_hook(lambda module, inputs, output: output * 2)
    with pytest.warns(RuntimeWarning, match="the submodule 0 has a forward hook"):
        assert_same(*pair, x)
    assert seen == [(3, 4)] * 2

    pair[1][0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    with pytest.raises(tenon.Error, match="stores a tensor"):
        pair[1](x)
    pair[1][2].register_full_backward_hook(print)
    with pytest.raises(tenon.Error, match="submodule 2 has a backward hook"):
        pair[1](x)


def test_torch_python_that_runs_only_once_is_reported(device):
    def forward(m, x):
        m.calls += 1
        return x * random.random()

    with pytest.warns(RuntimeWarning) as warned:
        tenon.torch.Module(Formula(forward, calls=0), device=device)(torch.ones(2))
    counter, generator = (str(each.message) for each in warned)
    assert "changes the number calls" in counter and "Python's or NumPy's generator" in generator


def reversed_gradient(x):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.view_as(x))
        backward = staticmethod(lambda context, gradient: -gradient)

    return Reverse.apply(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"into Python values.*test_torch_module.py:\d+"),
        (lambda x: x * x.tolist()[0], "into Python values"),
        (lambda x: torch.fft.fft(x).real, "operator aten.fft_fft"),
        (reversed_gradient, "autograd.Function .*Reverse"),
        (lambda x: x.register_hook(torch.neg) and x, "register_hook"),
    ],
)
def test_torch_unexportable_module_raises_or_falls_back(function, cause, device):
    model = Formula(lambda m, x: function(x * m.weight), weight=weight())
    with pytest.raises(tenon.Error, match=cause):
        tenon.torch.Module(model, device=device)(torch.randn(4))
    pair = twins(model, device, fallback=True)
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        for _ in range(2):
            assert_same(*pair, torch.randn(4))
    assert len(warned) == 1


def test_torch_bad_input_leaves_the_wrapper_usable(device):
    eager, wrapped = twins(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2)), device)
    for bad in (5, -1):
        with pytest.raises(tenon.Error, match="embedding"):
            wrapped(torch.tensor([0, bad]))
    with pytest.raises(tenon.Error, match=r"takes 4 features.*given 3"):
        tenon.torch.Module(wrapped[1], device=device)(torch.randn(2, 3))
    assert_same(eager, wrapped, torch.tensor([0, 4]))
