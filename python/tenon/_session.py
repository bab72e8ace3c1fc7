"""InferenceSession: a model, compiled for a device."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tenon import _arguments, _compatibility, _core, _forks, _tensors
from tenon._arguments import ModelSource
from tenon._compatibility import ModelMetadata, NodeArg, Provider, RunOptions, SessionOptions
from tenon._errors import Error, InvalidArgumentError


def _name_positional(positional: tuple[Any, ...], **named: Any) -> dict[str, Any]:
    """Adds the arguments that follow the model: Tenon's if they start with a device, else ORT's."""
    if positional and isinstance(positional[0], str):
        names = ("device", "threads", "strict")
    else:
        names = ("sess_options", "providers", "provider_options")
    if len(positional) > len(names):
        raise InvalidArgumentError(f"give the arguments after {names[-1]} by name")
    by_position = dict(zip(names, positional, strict=False))
    for name in by_position:
        if named[name] not in (None, False, "auto"):  # the defaults
            raise InvalidArgumentError(f"{name} is given by position and by name; give it once")
    return named | by_position


class InferenceSession:
    """A model, compiled for a device. Any number of threads may run it at once.

    Args:
        path_or_bytes: An ONNX file, or its content. The file must not change while this is alive.
        positional: `device, threads, strict`, or ONNX Runtime's `sess_options, providers,
            provider_options`.
        device: "cpu", "cuda", "cuda:N", "reference", or "auto": the first usable of `providers`
            if there are any, else a GPU if one is usable, else the CPU.
        threads: CPU threads. By default, the cores that the process may use.
        strict: Refuse tensor work on the host when the device is a GPU.
        precision: "fp32", "tf32", "bf16" or "fp16": how far the float32 operands of matmuls,
            convolutions and attention may be rounded.
        state: Pairs inputs with the outputs that become them in the next run, such as a KV cache.
            They stay on the device. Feed such an input in the first run, and later to reset it.
            Runs of a session with state take turns.
        disable: What to turn off, to find a fault: any of the passes "simplify", "recognise" and
            "fuse", CUDA "graphs", "cudnn", and the CPU's "winograd".
        tune: On a GPU, time the methods for each size of matmul and convolution once, and keep the
            fastest in the kernel cache.
        memory_limit: The most that one run's tensors may take, in bytes or as in "512MB" or "2GB".
            The weights are not counted.
        sess_options: As in ONNX Runtime.
        providers: As in ONNX Runtime.
        provider_options: As in ONNX Runtime; only "device_id" has an effect.
        disabled_optimizers: Accepted and ignored, as it names ONNX Runtime's own passes.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        *positional: Any,
        device: str = "auto",
        threads: int | None = None,
        strict: bool = False,
        precision: str = "fp32",
        state: Mapping[str, str] | None = None,
        disable: str | Iterable[str] | None = None,
        memory_limit: int | str | None = None,
        tune: bool = False,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        disabled_optimizers: Iterable[str] | None = None,
    ) -> None:
        given = _name_positional(
            positional,
            device=device,
            threads=threads,
            strict=strict,
            sess_options=sess_options,
            providers=providers,
            provider_options=provider_options,
        )
        options = given["sess_options"] or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise InvalidArgumentError(
                f"expected a device or tenon.SessionOptions, not {options!r}"
            )
        _compatibility.warn_of_missing_files(options)
        threads = given["threads"]
        count = _arguments.thread_option(
            options.intra_op_num_threads or None if threads is None else threads
        )
        state = {} if state is None else state
        compile_options = _arguments.compile_options(
            bool(given["strict"]), precision, state, disable or "", bool(tune), memory_limit
        )
        self._options = options
        self._model = _arguments.load_model(path_or_bytes, options)
        if given["device"] == "auto" and given["providers"]:
            opened = _compatibility.open_first_provider(
                given["providers"], given["provider_options"], count
            )
        else:
            opened = _core.open_device(_arguments.plain_text(given["device"], "device"), count)
        self._device = _core.device_name(opened)
        self._program = _core.compile(self._model, opened, compile_options)
        self._kept_outputs = frozenset(state.values())
        # The state is in a context; the extension makes a second one only for runs that overlap.
        self._turn = threading.Lock() if state else None
        self._output_names = tuple(output.name for output in self.get_outputs())
        self._input_dtypes = _arguments.input_types(self._model)
        if state:
            _forks.repair_in_children(self)

    def _repair_after_fork(self) -> None:
        # A run that the fork cut short keeps its context, so the next one starts with no state.
        self._turn = threading.Lock()

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Computes the named outputs, or for None, all but those that are kept as state.

        Inputs are NumPy arrays of any layout, DLPack tensors, or Python numbers and lists. Outputs
        are NumPy arrays; if any input is a torch tensor they are torch tensors, on its device.
        Strings are arrays of `str`, a sequence is a list, a map is a dict, and None is absent.
        """
        names = self._output_names if output_names is None else self._choose(output_names)
        stop = run_options._stop if isinstance(run_options, RunOptions) else None
        if self._turn is None:
            return self._run(names, input_feed, stop)
        with self._turn:
            return self._run(names, input_feed, stop)

    def _run(
        self, names: tuple[str, ...], input_feed: Mapping[str, Any], stop: bytearray | None
    ) -> list[Any]:
        outputs = _core.run(self._program, names, input_feed, None, stop)
        if outputs is not None:
            return outputs
        feed, placement = _tensors.convert_feed(input_feed, self._input_dtypes)
        outputs = _core.run(self._program, names, feed, placement, stop)
        if outputs is None:
            raise Error("an input could not be converted; pass it as a plain NumPy array")
        return _tensors.to_torch(outputs) if placement.as_torch else outputs

    def _choose(self, output_names: Iterable[str]) -> tuple[str, ...]:
        try:
            if not isinstance(output_names, str):
                return tuple(output_names) or self._output_names
        except TypeError:
            pass
        raise InvalidArgumentError(
            f"the outputs must be a list of names or None, not {output_names!r}"
        )

    def trim(self) -> None:
        """Frees what is kept only to be quick: plans, workspaces, packed weights and spare memory.

        Later runs make them again. Runs in progress, and the state with its workspace, stay.
        """
        _core.trim(self._program, self._turn is not None)

    def inspect(self, stage: str, feed: Mapping[str, Any]) -> str:
        """Shows what the compiler makes of the model for these inputs, as text for people.

        `stage` is "lower", "simplify", "recognise", "arrange", "decompose", "plan" or "kernels".
        It sees no state, so `feed` is as for a first run.
        """
        converted, _ = _tensors.convert_feed(feed, self._input_dtypes)
        text = _core.inspect(self._program, _arguments.plain_text(stage, "stage"), converted)
        if text is None:
            raise Error("an input could not be converted; pass it as a plain NumPy array")
        return text

    @property
    def device(self) -> str:
        """What the model runs on: "cpu", "cuda:N" or "reference"."""
        return self._device

    @property
    def variant_count(self) -> int:
        """How many plans have been compiled so far, each for a family of input sizes."""
        return _core.variant_count(self._program)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must feed, unless they have a value as state."""
        return _compatibility.describe_values(self._model, _core.INPUT)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the file."""
        return _compatibility.describe_values(self._model, _core.OPTIONAL_INPUT)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run(None, ...)` returns them."""
        outputs = _compatibility.describe_values(self._model, _core.OUTPUT)
        return [output for output in outputs if output.name not in self._kept_outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says about itself."""
        texts = ("producer_name", "graph_name", "graph_description", "domain", "description")
        return ModelMetadata(
            **{key: _core.model_property(self._model, key) for key in texts},
            version=int(_core.model_property(self._model, "version")),
            custom_metadata_map=dict(_core.model_metadata(self._model)),
        )

    def get_providers(self) -> list[str]:
        """The device, as ONNX Runtime would name it."""
        gpu = [_compatibility.CUDA_PROVIDER] if self._device.startswith("cuda") else []
        return [*gpu, _compatibility.CPU_PROVIDER]

    def disable_fallback(self) -> None:
        """Changes nothing: a session never moves to another device."""

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options
