"""Finds a language model's files, in a folder or on the Hugging Face hub, and reads them."""

import glob
import json
import mmap
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenon import _core, _extras
from tenon._errors import Error, FileError, InvalidArgumentError, InvalidModelError

USUAL_PLACES = [
    f"{folder}{name}.onnx"
    for name in ("model", "decoder_model_merged", "decoder_model")
    for folder in ("", "onnx/")
]
SETTINGS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
]
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.onnx)")

# The key of an external tensor's file name on the wire, then the tag and the length of that name.
LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


@dataclass(frozen=True)
class ModelFiles:
    """An ONNX file, and the folders to search for its tokenizer and settings, nearest first."""

    onnx: Path
    folders: tuple[Path, ...]

    def find(self, name: str) -> Path | None:
        paths = (folder / name for folder in self.folders)
        return next((path for path in paths if os.path.lexists(path)), None)

    def read_text(self, name: str) -> str | None:
        """The file, in whichever form of Unicode an editor saved it, or None if it is absent."""
        path = self.find(name)
        try:
            content = path.read_bytes() if path else None
            text = None if content is None else content.decode(json.detect_encoding(content))
        except OSError as error:
            raise FileError(f'cannot read "{path}": {error.strerror}') from error
        except UnicodeError as error:
            raise InvalidModelError(f'"{path}" is not UTF-8 ({error}); save it so') from error
        if text and text.startswith("version https://git-lfs"):
            raise InvalidModelError(f'"{path}" is only a Git LFS pointer; run `git lfs pull`')
        return text

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, which is empty if the file is absent."""
        text = self.read_text(name)
        try:
            settings = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, f"is not valid JSON ({error})") from error
        if not isinstance(settings, dict):
            raise self.damaged(name, "does not hold a JSON object")
        return settings

    def damaged(self, name: str, fault: str) -> InvalidModelError:
        return InvalidModelError(f'"{self.find(name)}" {fault}; correct it, or download it again')


def _choose_onnx(model: object, names: Iterable[str], wanted: str | None) -> str:
    found = sorted(name for name in names if name.endswith(".onnx") or name == wanted)
    choices = [wanted] if wanted else USUAL_PLACES + (found if len(found) == 1 else [])
    for name in choices:
        if name in found:
            return name
    if not found:
        raise FileError(
            f'"{model}" has no ONNX file; choose a model that has one, or export this one with '
            f"`optimum-cli export onnx --task text-generation-with-past --model {model} FOLDER`"
        )
    raise FileError(
        f'"{model}" has no {wanted or "model.onnx"}; choose one of its files with `file` or '
        f"--file: {', '.join(found)}"
    )


def _in_folder(model: object, folder: Path, wanted: str | None) -> ModelFiles:
    paths = [*folder.glob("*.onnx"), *folder.glob("*/*.onnx")]
    names = {path.relative_to(folder).as_posix() for path in paths}
    if wanted and (folder / wanted).is_file():
        names.add(wanted)
    onnx = folder / _choose_onnx(model, names, wanted)
    return ModelFiles(onnx, (onnx.parent, folder))


def _external_files(onnx: Path) -> set[str]:
    """Every name of external data in the file, and perhaps other bytes that look like one."""
    names = set()
    with onnx.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for length, start in [(match[1], match.end()) for match in LOCATION.finditer(content)]:
            end = start + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(length))
            names.add(content[start:end].decode(errors="replace"))
    return names


def _download(name: str, wanted: str | None, listed: list[str], hub: Any) -> ModelFiles:
    chosen = _choose_onnx(name, listed, wanted)
    beside = posixpath.dirname(chosen)

    def fetch(files: Iterable[str]) -> Path:
        patterns = [glob.escape(file) for file in sorted(set(files) & set(listed))]
        return Path(hub.snapshot_download(name, allow_patterns=patterns))

    needed = [chosen, *SETTINGS, *(posixpath.join(beside, file) for file in SETTINGS)]
    folder = fetch(needed)
    try:
        _core.load_model(os.fsencode(folder / chosen))
    except FileError:  # Searching only now spares reading through a file that holds its weights.
        data = (posixpath.join(beside, file) for file in _external_files(folder / chosen))
        folder = fetch([*needed, *map(posixpath.normpath, data)])
    return ModelFiles(folder / chosen, (folder / beside, folder))


def _cached_folder(name: str, in_cache: Callable[[str, str], object]) -> Path | None:
    paths = (in_cache(name, file) for file in SETTINGS)
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def _on_hub(name: str, wanted: str | None) -> ModelFiles:
    hub = _extras.require("huggingface_hub", "generate")
    try:
        return _download(name, wanted, hub.list_repo_files(name), hub)
    except Error:
        raise
    except Exception as error:  # The classes of network errors change between its versions.
        folder = _cached_folder(name, hub.try_to_load_from_cache)
        if folder and any(folder.glob(f"**/{glob.escape(wanted) if wanted else '*.onnx'}")):
            return _in_folder(name, folder, wanted)
        raise FileError(
            f'"{name}" is not a folder, and the Hugging Face hub gave no model of that name; '
            f"check the name, the network and, for a gated model, HF_TOKEN: {error}"
        ) from error


def locate(model: str | os.PathLike[str], wanted: str | os.PathLike[str] | None) -> ModelFiles:
    """The files of a folder, of an ONNX file's folder, or else of a name on the hub."""
    if not isinstance(model, (str, os.PathLike)) or not model:
        raise InvalidArgumentError(f"a model is a folder or a Hugging Face name, not {model!r}")
    if not isinstance(wanted, (str, os.PathLike, type(None))):
        raise InvalidArgumentError(f"file must be a path within the model, not {wanted!r}")
    file = None if wanted is None else Path(wanted).as_posix()
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return _in_folder(model, path, file)
    if os.path.isfile(path) and file:
        raise InvalidArgumentError(
            f'"{model}" is already a file; give its folder, or no other file'
        )
    if os.path.isfile(path):
        folder = Path(os.path.abspath(path)).parent
        return ModelFiles(path, (folder, folder.parent) if folder.name == "onnx" else (folder,))
    if isinstance(model, str) and HUB_NAME.fullmatch(model):
        return _on_hub(model, file)
    raise FileError(f'there is no folder or file "{model}", and it is not a Hugging Face name')
