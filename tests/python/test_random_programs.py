"""Random control flow on a device and on the reference, against ONNX Runtime.

TENON_PROGRAM_SEEDS=1000:5000 runs that range of seeds, and TENON_PROGRAM_SEEDS=1234 runs just one.
"""

import os

import numpy as np
import onnxruntime
import pytest

import tenon
from random_programs import Program, convert

pytestmark = [pytest.mark.slow_on_gpu, pytest.mark.filterwarnings("ignore:.*no GPU kernel")]

DISABLED = [""] * 5 + ["simplify", "fuse"]


def seeds():
    first, _, end = os.environ.get("TENON_PROGRAM_SEEDS", "0:40").partition(":")
    return range(int(first), int(end or int(first) + 1))


def expected_results(seed):
    """For each feed, the outputs; or None where ONNX Runtime fails. It does on the risks that a
    program takes, and on a few others, where it expects a wrong shape of an If."""
    program = Program(seed, plain=True)
    model = program.model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False
    oracle, results = None, []
    for feed in program.feeds:
        try:
            oracle = oracle or onnxruntime.InferenceSession(model, options)
            results.append(oracle.run(None, feed))
        except Exception:  # its errors have no closer base
            results.append(None)
    return results


def assert_equal(got, want):
    if isinstance(want, list):
        assert isinstance(got, list)
        for pair in zip(got, want, strict=True):
            assert_equal(*pair)
    elif want is None:
        assert got is None
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(got, want)


def check(seed, device):
    """Returns the share of the feeds that had an expected result."""
    program, results = Program(seed, plain=False), expected_results(seed)
    model = program.model.SerializeToString()
    for name in dict.fromkeys([device, "reference"]):
        session = tenon.InferenceSession(model, name, 1, disable=DISABLED[seed % len(DISABLED)])
        for feed, wanted in zip(program.feeds, results, strict=True):
            try:
                got, failure = session.run(None, feed), ""
            except (tenon.InvalidArgumentError, tenon.InvalidModelError) as error:
                failure = str(error)
                if wanted is not None or not program.risk:
                    raise
            else:
                # Tenon leaves out work that nothing reads, with its faults.
                if wanted is not None:
                    assert_equal(got, convert(wanted, program.dtype))
    report = tenon.explain(model, "cuda", inputs=feed)
    is_refused_when_compiled = "check the inputs:" in failure
    assert report.verdict != "runs" or not is_refused_when_compiled, failure
    assert failure or report.verdict != "cannot_run", report.to_text(brief=True)
    if any(results) and "o" not in feed:
        report = tenon.explain(model, "cuda")
        assert report.verdict != "cannot_run", report.to_text(brief=True)
    return np.mean([wanted is not None for wanted in results])


def test_random_programs(device):
    failures, compared = [], []
    for seed in seeds():
        print(f"seed {seed}", flush=True)  # in case the process dies
        try:
            compared.append(check(seed, device))
        except (AssertionError, tenon.Error) as error:
            failures.append(f"seed {seed}: {error}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert len(compared) < 20 or np.mean(compared) > 0.8
