"""No stored struct gains a field without a default, which would keep a daemon from reading what the last one wrote."""

import importlib
import pkgutil
import tomllib
from pathlib import Path

import msgspec
from msgspec import inspect

import monitord
from monitord.sessions.operations import Params, ToolParams

LIST = Path(__file__).with_name("structs.toml")


def subclasses(kind):
    for subclass in kind.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


def required_fields(roots):
    """By class, the stored names of the fields with no default, in `roots` and in whatever they hold."""
    found = {}

    def visit(node):
        if isinstance(node, inspect.StructType | inspect.NamedTupleType | inspect.DataclassType):
            name = f"{node.cls.__module__.removeprefix('monitord.')}.{node.cls.__name__}"
            if name in found:
                return
            found[name] = {field.encode_name for field in node.fields if field.required}
        if isinstance(node, inspect.Type | inspect.Field | tuple):
            for part in node if isinstance(node, tuple) else msgspec.structs.astuple(node):
                visit(part)

    visit(inspect.multi_type_info(roots))
    return found


def problems(found, stored):
    for name, required in found.items():
        if required and name not in stored:
            yield f'Add "{name}" = {sorted(required)} to {LIST.name}, or list it there under `never_stored`.'
        elif new := required - set(stored.get(name, ())):
            yield f"{name} needs a default for {', '.join(sorted(new))}: what is already stored lacks it."


def test_every_new_field_of_a_stored_struct_has_a_default():
    for module in pkgutil.walk_packages(monitord.__path__, "monitord."):
        if not module.name.endswith("main__"):
            importlib.import_module(module.name)
    listed = tomllib.loads(LIST.read_text())
    # A request's parameters count only where a stored struct holds them.
    roots = [
        kind
        for kind in set(subclasses(msgspec.Struct))
        if kind.__module__.startswith("monitord.")
        and not issubclass(kind, Params | ToolParams)
        and f"{kind.__module__}.{kind.__name__}".removeprefix("monitord.") not in listed["never_stored"]
    ]
    found = required_fields(roots)
    assert sorted(problems(found, listed["stored"])) == []
    assert listed["stored"].keys() - found.keys() == set(), "These have moved or gone."


def test_a_field_without_a_default_is_found_however_deep_it_lies():
    class Inner(msgspec.Struct, rename="camel"):
        old: int
        brand_new: int
        harmless: int = 0

    class Outer(msgspec.Struct):
        inner: dict[str, tuple[Inner | None, ...]] = {}

    name = f"{__name__}.Inner"
    (problem,) = problems(required_fields([Outer]), {name: ["old"]})
    assert problem.startswith(f"{name} needs a default for brandNew:")
