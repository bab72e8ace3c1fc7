"""Compares a wrapped module with the same module in eager PyTorch."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import tenon

# These tensors are tiny, and threads that spin for work only slow the other test processes.
torch.set_num_threads(1)


class Formula(torch.nn.Module):
    """A function of the module and the inputs, with the given parameters, buffers and layers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if isinstance(member, torch.Tensor) and not isinstance(member, torch.nn.Parameter):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *arguments, **options):
        return self.function(self, *arguments, **options)


def twins(module, device, **options):
    """The module, and a wrapped copy of it."""
    return module, tenon.torch.Module(copy.deepcopy(module), device=device, **options)


def assert_close(found, expected, tolerance=1e-5):
    """Within a share of the largest finite element. Types, shapes and Nones must agree."""
    for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if isinstance(other, torch.Tensor) and other.is_floating_point() and other.numel():
            scale = max(other.detach().nan_to_num(0, 0, 0).abs().max().item(), 1e-2)
            torch.testing.assert_close(one, other, rtol=0, atol=tolerance * scale, equal_nan=True)
        else:
            torch.testing.assert_close(one, other, rtol=0, atol=0)


def gradients_of(module):
    return [parameter.grad for parameter in module.parameters()]


def observe(module, inputs):
    """The outputs, the gradients of a random sum of them, and all that the call leaves behind."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    module.zero_grad()
    torch.manual_seed(0)
    outputs = tree_leaves(module(*inputs))
    active = [y for y in outputs if y.requires_grad]
    torch.manual_seed(1)
    torch.autograd.backward(active, [torch.randn(y.shape, dtype=y.dtype) for y in active])
    gradients = [x.grad for x in inputs] + gradients_of(module)
    return outputs, [y.requires_grad for y in outputs], gradients, inputs, list(module.buffers())


def assert_same(eager, wrapped, *inputs, tolerance=1e-5):
    assert_close(observe(wrapped, inputs), observe(eager, inputs), tolerance)
