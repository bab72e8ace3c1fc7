"""Trainer.fit: the order of the data, where it stops, and going on after an interruption."""

import numpy as np
import pytest

import tenon
from trainer_checks import assert_same_bits, batch, by_hand, network, open_trainer, weights_of

DATA = batch(0, 22)


def rows(first, end):
    return {name: array[first:end] for name, array in DATA.items()}


def record_batches(trainer, stop_after=None):
    """Gives a list that gets the numbers of each batch's rows."""
    seen, step = [], trainer.step

    def recording_step(feed):
        if len(seen) == stop_after:
            raise KeyboardInterrupt
        seen.append([DATA["x"][:, 0].tolist().index(row[0]) for row in feed["x"]])
        assert list(feed["labels"]) == DATA["labels"][seen[-1]].tolist()
        return step(feed)

    trainer.step = recording_step
    return seen


def test_it_learns_and_evaluates_after_each_epoch():
    trainer, held_out = open_trainer("cpu", optimizer=tenon.AdamW(lr=0.05)), batch(1, 45)
    history = trainer.fit(batch(0, 200), epochs=4, evaluation=held_out)
    assert list(history.losses) == list(range(1, 29))
    assert list(history.evaluations) == [7, 14, 21, 28]
    assert history.evaluations[28] == pytest.approx(by_hand(weights_of(trainer), held_out)[1], 1e-5)
    assert history.evaluations[28] < history.losses[1] / 3


def test_each_epoch_takes_every_row_once_in_an_order_that_the_seed_decides():
    def epochs(**options):
        trainer = open_trainer("cpu", seed=options.pop("seed", None))
        seen = record_batches(trainer)
        trainer.fit(DATA, batch_size=8, epochs=2, **options)
        assert list(map(len, seen)) == [8, 8, 6] * 2
        return [tuple(np.concatenate(seen[first : first + 3])) for first in (0, 3)]

    orders = [*epochs(), *epochs(seed=1), *epochs(shuffle=False)]
    assert orders[:2] == epochs(seed=0)
    assert orders[4] == orders[5] == tuple(range(22))
    assert len(set(orders)) == 5
    assert all(sorted(order) == list(range(22)) for order in orders)


def test_lists_are_rows_too():
    from_lists, from_arrays = open_trainer("cpu"), open_trainer("cpu")
    lists = {name: array.tolist() for name, array in DATA.items()}
    assert from_lists.fit(lists, batch_size=8) == from_arrays.fit(DATA, batch_size=8)


def test_a_fixed_batch_size_leaves_out_the_rest():
    trainer = open_trainer("cpu", network(rows=5))
    assert len(trainer.fit(DATA).losses) == 4
    with pytest.raises(tenon.InvalidArgumentError, match="fixes the batch size at 5"):
        trainer.fit(DATA, batch_size=4, epochs=2)


def test_an_iterable_is_taken_as_it_comes_and_the_last_step_may_be_short():
    feeds = [rows(0, 8), rows(8, 16), rows(16, 22)]
    fitted, stepped = (open_trainer("cpu", accumulate=2) for _ in range(2))
    history = fitted.fit(iter(feeds))
    losses = [stepped.step(feed) for feed in feeds]
    stepped.update()
    assert history.losses == {1: (losses[0] + losses[1]) / 2, 2: losses[2]}
    assert_same_bits(weights_of(fitted), weights_of(stepped))
    with pytest.warns(RuntimeWarning, match="ran out"):
        assert list(fitted.fit(iter(feeds), steps=9).losses) == [3, 4]


def test_it_stops_at_the_first_limit_counting_what_came_before():
    trainer = open_trainer("cpu", schedule="linear", total_steps=7)
    assert list(trainer.fit(DATA, batch_size=8, steps=2, epochs=5).losses) == [1, 2]
    assert list(trainer.fit(DATA, steps=5, epochs=1).losses) == [3]
    assert list(trainer.fit(DATA).losses) == [4, 5, 6, 7]
    with pytest.warns(RuntimeWarning, match="nothing to do"):
        assert not trainer.fit(DATA, epochs=2).losses


@pytest.mark.parametrize(
    "data", [DATA, [rows(0, 5), rows(5, 14), rows(14, 22)]], ids=["rows", "list"]
)
def test_an_interrupted_run_goes_on_exactly(tmp_path, data):
    whole, cut = (
        open_trainer("cpu", network(dropout=True), accumulate=2, seed=3) for _ in range(2)
    )
    whole.fit(data, batch_size=6, epochs=3)
    record_batches(cut, stop_after=5)
    with pytest.raises(KeyboardInterrupt):
        cut.fit(data, batch_size=6, epochs=3, checkpoint=tmp_path / "run.onnx")
    resumed = tenon.Trainer(tmp_path / "run.onnx", device="cpu")
    assert resumed.progress[:4] == (5, 2, 0, 1)
    resumed.fit(data, epochs=3)
    assert resumed.progress == whole.progress
    assert_same_bits(weights_of(resumed), weights_of(whole))


def test_checkpoints_and_evaluations_come_at_their_steps(tmp_path):
    def feeds():
        for _ in range(5):
            yield DATA
            saved.append(path.exists() and tenon.Trainer(path, device="cpu").progress.steps)

    path, saved = tmp_path / "run.onnx", []
    history = open_trainer("cpu").fit(
        feeds(), checkpoint=path, checkpoint_every=2, evaluation=[DATA], evaluate_every=3
    )
    assert saved == [False, 2, 2, 4, 4]
    assert tenon.Trainer(path, device="cpu").progress.steps == 5
    assert list(history.evaluations) == [3, 5]


def test_the_bar_shows_the_loss_and_the_time_left(capsys):
    open_trainer("cpu").fit(DATA, batch_size=8)
    assert not capsys.readouterr().err, "this is no terminal"
    history = open_trainer("cpu").fit(DATA, batch_size=8, progress=True)
    last = capsys.readouterr().err.split("\r")[-1]
    assert "3/3" in last
    assert "<00:00" in last
    assert f"loss {history.losses[3]:.4g}" in last


@pytest.mark.parametrize(
    ("data", "options", "phrase"),
    [
        (DATA | {"labels": DATA["labels"][:9]}, {}, '"x" has 22, "labels" has 9'),
        (rows(0, 0), {}, "0 rows"),
        ([], {}, "no batches"),
        (DATA["x"], {}, "dict from input names"),
        (DATA, {"batch_size": 0}, "batch_size"),
        (DATA, {"epochs": 1.5}, "epochs"),
        (DATA, {"checkpoint_every": 2}, "needs a checkpoint"),
        (DATA, {"evaluate_every": 2}, "needs evaluation data"),
        (DATA, {"evaluation": iter([DATA])}, "not an iterator"),
        (DATA, {"evaluation": {"x": DATA["x"]}}, '"labels"'),
        (DATA, {"checkpoint": "absent/run.onnx"}, "make its folder"),
    ],
)
def test_a_mistake_is_explained_before_any_step(data, options, phrase):
    trainer = open_trainer("cpu")
    with pytest.raises(tenon.InvalidArgumentError, match=phrase):
        trainer.fit(data, **options)
    assert trainer.progress.batches == 0
