"""Real architectures train through tenon.torch.Module as they do in eager PyTorch."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tenon
from tests import zoo

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]

STEPS = 20


def without_dropout(model):
    """Tenon's masks are its own, so no oracle has them."""
    import torch

    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "dropout" in name or (name == "p" and isinstance(module, torch.nn.Dropout))
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
    return model


def loss_of(case, model, feed):
    """The model's own, or else the distance of its first output from fixed numbers."""
    import torch

    output = case.call(model, **feed)[0]
    target = torch.arange(output.numel()).view_as(output).sin()
    return (output - target).square().mean() if output.ndim else output


@pytest.mark.parametrize("name", zoo.RANDOM)
def test_torch_architecture_trains_as_in_eager(name, device):
    import torch

    from tests.zoo.case import randomise
    from torch_checks import gradients_of, twins

    torch.manual_seed(0)
    case = getattr(importlib.import_module(f"tests.zoo.{zoo.RANDOM[name]}"), name)(False)
    case.model.eval()
    randomise(case)
    pair = twins(without_dropout(case.model).train(), device)
    # Small images have few ReLU inputs, and so none that rounding could move across 0.
    sizes = {"resnet": [(4, 35, 41), (5, 42, 33)], "llama": [(3, 5, 22), (4, 7, 9)]}
    sizes |= {"mobilenet": sizes["resnet"], "gpt2": sizes["llama"], "vit": [(2,), (5,)]}
    first, second = sizes.get(name, [case.trace, case.sets[1]])
    feeds = [case.feed(*first), case.feed(*second)]

    gradients, losses = [], []
    for model in pair:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6)
        losses.append([])
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = loss_of(case, model, feeds[step % 2])
            loss.backward()
            if step == 0:
                gradients.append(gradients_of(model))
            optimizer.step()
            losses[-1].append(loss.item())

    # Some gradients, such as those of the keys' biases, are 0 but for rounding.
    largest = max(each.abs().max().item() for each in gradients[0] if each is not None)
    for expected, found in zip(*gradients, strict=True):
        scale = 0 if expected is None else expected.abs().max().item()
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * scale + 1e-5 * largest)
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert losses[0][-2] < 0.99 * losses[0][0]
    assert tenon.torch.export_count(pair[1]) == 1


def test_torch_hugging_face_model_works_with_its_defaults(device, tmp_path):
    import torch

    from tests.zoo.decoders import llama_model
    from torch_checks import assert_close, gradients_of, twins

    torch.manual_seed(0)
    eager, wrapped = pair = twins(llama_model(False), device, threads=2)
    ids = torch.randint(3, 259, (3, 7))
    assert wrapped.config.use_cache and wrapped.lm_head.weight is wrapped.model.embed_tokens.weight

    def train(model):
        model.zero_grad()
        output = model(input_ids=ids, labels=ids, output_hidden_states=True)
        output.loss.backward()
        cache = output.past_key_values
        keys = cache and (cache.get_seq_length(), cache.layers[1].keys)
        return output.loss, output["logits"], output.hidden_states, keys, gradients_of(model)

    assert_close(train(wrapped), train(eager), 1e-4)
    for model in pair:
        model.gradient_checkpointing_enable()
    assert_close(train(wrapped), train(eager), 1e-4)

    def decode(model):
        output = model.eval()(ids)
        step = model(ids[:, :1], past_key_values=output.past_key_values)
        return type(step), output.past_key_values.get_seq_length(), step.logits

    with torch.no_grad():
        found, expected = decode(wrapped), decode(eager)
    assert found[0] is expected[0]
    assert_close(found[1:], expected[1:])
    assert wrapped.generate(ids, max_new_tokens=2).equal(eager.generate(ids, max_new_tokens=2))
    wrapped.save_pretrained(tmp_path)
    loaded = type(eager).from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_close(loaded.state_dict(), eager.state_dict(), 0)


def test_torch_two_ranks_learn_what_one_process_does(device, tmp_path):
    import torch

    import torch_ranks
    from torch_checks import assert_close

    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    script = Path(torch_ranks.__file__)
    subprocess.run([*launch, script, device, tmp_path], env=environment, check=True, timeout=600)

    alone = torch_ranks.make_model()
    torch_ranks.train(alone, slice(None))
    for rank in range(2):
        weights, events = torch.load(tmp_path / f"{rank}.pt")
        assert_close(weights, alone.state_dict())
        # The last step's gradients were on their way before its last segment ran.
        last_step = events[len(events) - events[::-1].index("forward") :]
        assert "segment" in last_step[last_step.index("send") :]
