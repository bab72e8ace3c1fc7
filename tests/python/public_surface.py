"""Lists what Tenon makes public, as lines of `name: trait; trait`.

    python tests/python/public_surface.py SOURCE BUILD > tests/released/VERSION.txt

Later versions may add names and traits, and may take none away. Offsets are for 64-bit machines.
"""

import dataclasses
import enum
import importlib
import inspect
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import tenon

# Callers make these, or arrays of them. The other structs are Tenon's, and may grow at the end.
STRUCTS_OF_FIXED_SIZE = ["tenon_error", "tenon_option", "tenon_tensor", "tenon_value_info"]


def output_of(*command):
    return subprocess.check_output(command, text=True)


def defined_symbols(library, table="--dynamic"):
    listing = output_of("nm", table, "--defined-only", "--format=posix", library)
    return {line.split()[0] for line in listing.splitlines() if line and not line.endswith(":")}


# ---- C ----


def c_functions(source, library):
    exported = defined_symbols(library)
    for result, name, parameters in re.findall(r"TENON_API ([\w *]+?)(\w+)(\([^;]*\));", source):
        types = re.sub(r"(\*|\w )\w+(?=[,)])", lambda match: match[1].rstrip(), parameters)
        yield f"c {name}", [result + types, *(["exported"] if name in exported else [])]


def c_fields(source):
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", source):
        for base, declarators in re.findall(r"((?:const )?\w+) ([^;]+);", body):
            for declarator in declarators.split(", "):
                stars, name, length = re.fullmatch(r"(.*?)(\w+)(\[\d+\])?", declarator).groups("")
                yield struct, name, f"{base} {stars}{length}".strip()


def c_values(headers, expressions):
    """What the compiler makes of each expression."""
    includes = "".join(f'#include "{header}"\n' for header in headers)
    prints = "".join(f'printf("%ld\\n", (long)({each}));\n' for each in expressions)
    program = f"#include <stdio.h>\n{includes}int main(void) {{\n{prints}}}\n"
    with tempfile.TemporaryDirectory() as folder:
        compiler = ["cc", "-xc", "-", f"-I{headers[0].parents[1]}", "-o", f"{folder}/values"]
        subprocess.run(compiler, input=program, text=True, check=True)
        return output_of(f"{folder}/values").split()


def c_surface(include, library):
    headers = sorted(include.glob("tenon/*.h"))
    source = "".join(header.read_text() for header in headers)
    source = " ".join(re.sub(r"/\*.*?\*/|^#.*?$", " ", source, flags=re.S | re.M).split())
    yield "c library", re.findall(r"soname: \[(.*)\]", output_of("readelf", "--dynamic", library))
    yield "c headers", [header.name for header in headers]
    yield from c_functions(source, library)

    # A name, its traits so far, and the expression that gives its last one.
    numbered = []
    for kind, body in re.findall(r"typedef enum (\w+) \{(.*?)\}", source):
        numbered += [(name, [kind], name) for name in re.findall(r"TENON_\w+", body)]
    for struct, name, kind in c_fields(source):
        numbered.append((f"{struct}.{name}", [kind], f"offsetof({struct}, {name})"))
    numbered += [(f"sizeof({name})", [], f"sizeof({name})") for name in STRUCTS_OF_FIXED_SIZE]
    values = c_values(headers, [expression for *_, expression in numbered])
    for (name, traits, _), value in zip(numbered, values, strict=True):
        yield f"c {name}", [*traits, value]


# ---- Python ----


def is_public(name):
    return not name.startswith("_") or name in ("__iter__", "__next__", "__len__", "__enter__")


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "tenon"


def parameters_of(name, function):
    listed = inspect.signature(function).parameters.values()
    for place, each in enumerate(each for each in listed if each.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind == each.VAR_POSITIONAL else '**'})", ["optional"]
            continue
        traits = [] if each.kind == each.POSITIONAL_ONLY else ["by name"]
        traits += [] if each.kind == each.KEYWORD_ONLY else [f"place {place}"]
        traits += [] if each.default is each.empty else ["optional", f"default {each.default!r}"]
        yield f"{name}({each.name})", traits


def class_surface(name, kind):
    bases = [base.__name__ for base in kind.__mro__[1:-1] if is_public(base.__name__)]
    yield name, ["class", *(f"is {base}" for base in bases if not issubclass(kind, enum.Enum))]
    if issubclass(kind, enum.Enum):
        yield from ((f"{name}.{member.name}", [str(member.value)]) for member in kind)
        return

    members = {}
    for base in reversed(kind.__mro__):
        members |= vars(base) if is_ours(base) else {}
    fields = getattr(kind, "_fields", ())
    attributes = [each for each in members if is_public(each)]
    if dataclasses.is_dataclass(kind):
        attributes += [field.name for field in dataclasses.fields(kind) if is_public(field.name)]
    elif "__init__" in members:
        source = inspect.getsource(kind.__init__)
        attributes += re.findall(r"self\.([a-z]\w*)(?:: .*)? = ", source)
    if "__init__" in members:
        yield from parameters_of(name, kind.__init__)
    for each in dict.fromkeys(attributes):
        if each in fields:
            yield f"{name}.{each}", ["attribute", f"place {fields.index(each)}"]
        elif inspect.isroutine(getattr(kind, each, None)):
            yield from object_surface(f"{name}.{each}", getattr(kind, each))
        else:
            yield f"{name}.{each}", ["attribute"]


def object_surface(name, thing):
    if inspect.isclass(thing):
        yield from class_surface(name, thing)
    else:
        yield name, ["function"]
        yield from parameters_of(name, thing)


def python_surface():
    submodules = sorted(path.stem for path in Path(tenon.__file__).parent.glob("[a-z]*.py"))
    for module in [tenon, *(importlib.import_module(f"tenon.{name}") for name in submodules)]:
        names = getattr(module, "__all__", None) or [
            name
            for name, thing in vars(module).items()
            if is_public(name) and getattr(thing, "__module__", None) == module.__name__
        ]
        for name in names:
            yield from object_surface(f"python {module.__name__}.{name}", getattr(module, name))
    # Callers get these from a report, and do not import them.
    for name, thing in vars(tenon._explain).items():
        if hasattr(thing, "_fields"):
            yield from class_surface(f"python report's {name}", thing)


# ---- Commands, and the distribution ----


def flags_of(name, *command):
    yield name, ["command"]
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)( [A-Z])?", output_of(*command, "--help"), re.M)
    for flag, value in listed:
        yield f"{name} {flag}", ["takes a value" if value else "takes none"]


def command_surface(command):
    listing = output_of(command, "--help").partition("Commands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\w+)", listing, re.M):
        yield from flags_of(f"command tenon {name}", command, name)
    script = "from tenon._generate_command import main; main()"
    yield from flags_of("command tenon-generate", sys.executable, "-c", script)


def surface(root, build):
    """The traits of each public name, for the source in `root` as it is built in `build`."""
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    return {
        **dict(c_surface(root / "include", build / "libtenon.so")),
        **dict(python_surface()),
        **dict(command_surface(build / "tenon")),
        f"pip {project['name']} extras": list(project["optional-dependencies"]),
        f"pip {project['name']} scripts": list(project["scripts"]),
    }


def parse_surface(text):
    lines = (line.partition(": ") for line in text.splitlines())
    return {name: traits.split("; ") for name, _, traits in lines}


def breaks(released, current):
    """What would stop a program that was written for `released`."""
    for name, traits in released.items():
        if name not in current:
            yield f"{name} is gone"
        elif lost := [trait for trait in traits if trait not in current[name]]:
            yield f"{name} was {'; '.join(lost)}, and is {'; '.join(current[name])}"
    for name, traits in current.items():
        function, is_parameter, _ = name.partition("(")
        if is_parameter and function in released and name not in released:
            yield from [] if "optional" in traits else [f"{name} is new, and has no default"]


if __name__ == "__main__":
    for name, traits in surface(Path(sys.argv[1]).resolve(), Path(sys.argv[2])).items():
        print(f"{name}: {'; '.join(traits)}")
