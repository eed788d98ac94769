"""What programs can rely on, as data, and the ways in which one interface can break another."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import maxtext_vllm
from maxtext_vllm.adapters.cli.main import _parser
from maxtext_vllm.config import maxtext_keys, schema

RECORD = Path(__file__).with_name("interface.json")

# None stands for every public name that the module defines.
MODULES = {
    "maxtext_vllm": maxtext_vllm.__all__,
    "maxtext_vllm.adapters.jetstream.chunked_prefill": None,
    "maxtext_vllm.adapters.jetstream.decode": ["decode_multi"],
    "maxtext_vllm.adapters.jetstream.engine_api": None,
    "maxtext_vllm.adapters.jetstream.pages": ["OutOfPagesError"],
    "maxtext_vllm.adapters.jetstream.token_utils": None,
    "maxtext_vllm.errors": ["ConfigError", "WeightsError"],
}
VARIADIC = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def describe():
    """The interface of whichever maxtext_vllm is imported."""
    names = {}
    for module, public in MODULES.items():
        names |= describe_module(importlib.import_module(module), public)
    return {
        "names": names,
        "commands": describe_commands(_parser()),
        "settings": describe_settings(),
        "environment": environment_variables(),
    }


def describe_module(module, public=None):
    names = {}
    for name in public or _defined_names(module):
        path = f"{module.__name__}.{name}"
        value = getattr(module, name)
        if inspect.isclass(value) and _is_ours(value, module):
            names |= _describe_class(path, value, module)
        else:
            names[path] = _describe_value(value)
    return names


def _is_ours(cls, module):
    return cls.__module__.partition(".")[0] == module.__name__.partition(".")[0]


def _defined_names(module):
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign):
            names += [target.id for target in node.targets if isinstance(target, ast.Name)]
        elif isinstance(node, ast.TypeAlias):
            names.append(node.name.id)
    return [name for name in names if not name.startswith("_")]


def _describe_class(path, cls, module):
    own = [base for base in cls.__mro__ if _is_ours(base, module)]
    members = set()
    for base in own:
        members |= _declared_members(base)
    if dataclasses.is_dataclass(cls):
        members.add("__init__")
    builtin_bases = [base.__name__ for base in cls.__mro__ if base.__module__ == "builtins"]
    names = {path: {"bases": builtin_bases}}
    for name in sorted(members):
        if not name.startswith("_") or name in ("__init__", "__call__"):
            names[f"{path}.{name}"] = _describe_value(getattr(cls, name, None))
    return names


def _declared_members(cls):
    """From the source, since only an instance has the attributes that its methods assign."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    members = set()
    for node in definition.body:
        if isinstance(node, ast.FunctionDef):
            members.add(node.name)
        elif isinstance(node, ast.AnnAssign):
            members.add(node.target.id)
        elif isinstance(node, ast.Assign):
            members |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    for node in ast.walk(definition):
        assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if assigned and ast.unparse(node.value) == "self":
            members.add(node.attr)
    return members


def _describe_value(value):
    if not inspect.isroutine(value) or inspect.ismethoddescriptor(value):
        return {}
    parameters = {}
    for index, parameter in enumerate(inspect.signature(value).parameters.values()):
        facts = {}
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["position"] = index
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["keyword"] = True
        if parameter.default is not parameter.empty:
            facts["default"] = repr(parameter.default)
        elif parameter.kind not in VARIADIC:
            facts["required"] = True
        parameters[VARIADIC.get(parameter.kind, parameter.name)] = facts
    return {"parameters": parameters}


def describe_commands(parser):
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return {name: {"parameters": _flags(command)} for name, command in commands.choices.items()}


def _flags(parser):
    flags = {}
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        facts = {"nargs": action.nargs, "type": getattr(action.type, "__name__", "str")}
        if action.required and action.nargs != "*":
            facts["required"] = True
        else:
            facts["default"] = repr(action.default)
        if action.choices:
            facts["choices"] = list(action.choices)
        for name in action.option_strings or [f"argument {positional.index(action)}"]:
            flags[name] = facts
    return flags


def describe_settings():
    settings = {}
    for name, field in schema.Config.model_fields.items():
        settings[name] = {"default": repr(field.default)}
    json_schema = schema.Config.model_json_schema()
    for name, facts in json_schema["properties"].items():
        if choices := _choices(facts, json_schema):
            settings[name]["choices"] = choices
    accepted = {*settings, *maxtext_keys.ARCHITECTURE, *maxtext_keys.FIXED, *maxtext_keys.inert()}
    return {"own": settings, "aliases": dict(schema._ALIASES), "accepted": sorted(accepted)}


def _choices(facts, json_schema):
    if "$ref" in facts:
        return _choices(json_schema["$defs"][facts["$ref"].rpartition("/")[2]], json_schema)
    if "const" in facts:
        return [facts["const"]]
    nested = [choice for each in facts.get("anyOf", ()) for choice in _choices(each, json_schema)]
    return facts.get("enum", nested)


def environment_variables():
    """Those that the manual lists and the source names."""
    package = Path(maxtext_vllm.__file__).parent
    table = (package.parent / "docs/settings.md").read_text().partition("## Environment")[2]
    listed = set(re.findall(r"`([A-Z][A-Z_]+)`", table))
    named = set()
    for path in _sources(package):
        nodes = ast.walk(ast.parse(path.read_text()))
        named |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    return sorted(listed & named)


def _sources(package):
    for folder, _, files in package.walk(follow_symlinks=True):
        yield from (folder / name for name in files if name.endswith(".py"))


def breaks(old, new, where=""):
    """Each way in which a program written for `old` could fail on `new`. Additions are none."""
    if isinstance(old, list):
        return [f"{where} lost {item}" for item in old if item not in new]
    if not isinstance(old, dict):
        return [] if old == new else [f"{where} was {old}, and is {new}"]
    found = []
    for key, value in old.items():
        if key in new:
            found += breaks(value, new[key], f"{where} {key}".strip())
        elif key != "required":
            found.append(f"{where} lost {key}".strip())
    if "parameters" in old:
        for name, facts in new.get("parameters", {}).items():
            before = old["parameters"].get(name, {})
            if facts.get("required") and not before.get("required"):
                found.append(f"{where} now requires {name}".strip())
    return found
