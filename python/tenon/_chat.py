"""Chat templates. They are programs that come with a model, so they run in Jinja's sandbox.

The names and the handling of white space are those that transformers gives to templates.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from tenon import _extras
from tenon._errors import InvalidArgumentError, InvalidModelError
from tenon._model_files import ModelFiles

Message = Mapping[str, Any]


def find_template(files: ModelFiles, tokenizer_config: Mapping[str, Any]) -> str | None:
    template: Any = (
        files.read_text("chat_template.jinja")
        or files.read_json("chat_template.json").get("chat_template")
        or tokenizer_config.get("chat_template")
    )
    if isinstance(template, list) and all(isinstance(each, dict) for each in template):
        defaults = (each.get("template") for each in template if each.get("name") == "default")
        template = next(defaults, template)
    if template and not isinstance(template, str):
        raise InvalidModelError(
            'the model\'s chat_template is neither text nor a list with one named "default"; '
            "put the template in chat_template.jinja"
        )
    return template or None


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgumentError(f"the model's chat template refuses these messages: {reason}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _sandbox() -> Any:
    extension = _extras.require("jinja2.ext", "generate").Extension

    class Generation(extension):  # type: ignore[misc, valid-type]
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = frozenset(["generation"])

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(["name:endgeneration"], drop_needle=True)

    environment = _extras.require("jinja2.sandbox", "generate").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment


def render(template: str, messages: Sequence[Message], special_tokens: Mapping[str, str]) -> str:
    """The conversation as text, up to where the assistant is to speak."""
    sandbox = _sandbox()
    names = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return str(sandbox.from_string(template).render({**special_tokens, **names}))
    except InvalidArgumentError:
        raise
    except Exception as error:  # A template can fail in any way that Python can.
        raise InvalidModelError(
            f"the model's chat template failed ({type(error).__name__}: {error}); "
            "to do without it, write the whole prompt yourself and use `raw` or --raw"
        ) from error
