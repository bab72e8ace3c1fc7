"""Where generation finds a model: in folders, and on a hub that is a folder too."""

import fnmatch
import shutil
import sys

import huggingface_hub
import onnx
import pytest

import tenon
from language_models import END, reciting, write

CONFIG = {"eos_token_id": END}


def saying(word):
    return reciting([*word.encode(), END])


def answer(model, **options):
    return "".join(tenon.generate(tenon.LanguageModel(model, device="cpu", **options), "a"))


def files_in(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


@pytest.mark.parametrize("file", ["model.onnx", "onnx/model.onnx", "the only one.onnx"])
def test_the_usual_places(tmp_path, file):
    write(tmp_path, saying("yes"), file=file, config=CONFIG)
    assert answer(tmp_path) == answer(str(tmp_path / file)) == "yes"


def test_choosing_a_file(tmp_path):
    write(tmp_path, saying("a"), file="onnx/a.onnx", config=CONFIG)
    write(tmp_path, saying("b"), file="onnx/b.onnx")
    assert answer(tmp_path, file="./onnx/b.onnx") == "b"
    for file in [None, "c.onnx"]:
        with pytest.raises(tenon.FileError, match=r"--file: onnx/a\.onnx, onnx/b\.onnx"):
            answer(tmp_path, file=file)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    write(tmp_path, saying("é"), config=CONFIG)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert answer(tmp_path) == "é"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", b'{"a": 1,}', "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b'{"a": "\xe9"}', "not UTF-8"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "eos_token_id '2'"),
        ("tokenizer.json", b"{}", "not a tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, content, words):
    (write(tmp_path, saying("a")) / name).write_bytes(content)
    with pytest.raises(tenon.InvalidModelError, match=f"{name}.*{words}"):
        answer(tmp_path)


def test_missing_files(tmp_path):
    with pytest.raises(tenon.FileError, match="no folder or file"):
        answer(str(tmp_path / "missing"))
    with pytest.raises(tenon.FileError, match=r"has no ONNX file.*optimum-cli export"):
        answer(tmp_path)
    (write(tmp_path, saying("a")) / "tokenizer.json").unlink()
    with pytest.raises(tenon.FileError, match=r"no tokenizer\.json"):
        answer(tmp_path)


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    write(tmp_path, saying("a"))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(tenon.Error, match=r"tokenizers.*pip install 'tenon-rt\[generate\]'"):
        answer(tmp_path)


class Hub:
    """Serves one folder as the repository "maker/model"."""

    def __init__(self, folder):
        self.remote, self.cache, self.is_online = folder / "remote", folder / "cache", True

    def list_repo_files(self, name):
        if not self.is_online or name != "maker/model":
            raise RuntimeError("no answer")
        return files_in(self.remote)

    def snapshot_download(self, name, allow_patterns):
        for pattern in allow_patterns:
            for file in fnmatch.filter(self.list_repo_files(name), pattern):
                (self.cache / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.remote / file, self.cache / file)
        return str(self.cache)

    def try_to_load_from_cache(self, name, file):
        path = self.cache / file
        return str(path) if name == "maker/model" and path.exists() else None


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for name in ["list_repo_files", "snapshot_download", "try_to_load_from_cache"]:
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


@pytest.mark.parametrize("data", ["model.onnx_data", "[weights]" + "s" * 130])
def test_only_what_is_needed_is_downloaded(hub, data):
    write(hub.remote, saying("other"), file="onnx/model_q4.onnx", config=CONFIG)
    onnx.save(
        saying("yes"), hub.remote / "onnx/model.onnx", save_as_external_data=True, location=data
    )
    (hub.remote / "model.safetensors").write_bytes(b"unwanted")
    assert answer("maker/model") == "yes"
    needed = ["config.json", "onnx/model.onnx", f"onnx/{data}", "tokenizer.json"]
    assert files_in(hub.cache) == sorted(needed)

    hub.is_online = False
    assert answer("maker/model") == "yes"
    with pytest.raises(tenon.FileError, match="no answer"):
        answer("maker/model", file="onnx/model_q4.onnx")


def test_a_repository_with_no_onnx_file(hub):
    (write(hub.remote, saying("a")) / "model.onnx").unlink()
    with pytest.raises(tenon.FileError, match=r"no ONNX file.*--model maker/model"):
        answer("maker/model")
    assert not hub.cache.exists()
    with pytest.raises(tenon.FileError, match='"maker/other" is not a folder, and the Hugging'):
        answer("maker/other")
