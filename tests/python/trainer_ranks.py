"""What each of two processes under torchrun does. Its findings go in a checkpoint's notes."""

import sys
import warnings
from pathlib import Path

import numpy as np
from onnx import numpy_helper

import tenon
from trainer_checks import batch, network, open_trainer

STEPS = 5
OPTIONS = {"optimizer": tenon.AdamW(lr=0.05), "accumulate": 2, "clip_norm": 0.3}


def joined_batch(index):
    """One of them spoils the second process's half alone."""
    feed = batch(index, 16)
    if index == 4:
        feed["x"][-1] = np.nan
    return feed


def main(folder):
    import torch.distributed as distributed

    distributed.init_process_group("gloo")
    rank, group = distributed.get_rank(), distributed.group.WORLD

    def share(feed):
        return {name: np.split(array, 2)[rank] for name, array in feed.items()}

    # The second starts with other weights, and must be given the first's.
    model = network()
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + rank, tensor.name))
    trainer = open_trainer("cpu", model, threads=1, process_group=group, **OPTIONS)
    try:
        trainer.fit([batch(0)] * (1 + rank))
    except tenon.InvalidArgumentError as error:
        trainer.notes["refusal"] = str(error)

    warnings.filterwarnings("ignore", "step 3 was skipped")
    feeds, held_out = [share(joined_batch(i)) for i in range(2 * STEPS)], [share(batch(99, 16))]
    history = trainer.fit(feeds, evaluation=held_out, checkpoint=folder / "shared.onnx")
    trainer.notes["evaluation"] = repr(history.evaluations[STEPS])
    dropping = open_trainer("cpu", network(dropout=True), threads=1, process_group=group)
    trainer.notes["dropout"] = repr(dropping.step(batch(0)))
    trainer.save(folder / f"{rank}.onnx")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
