"""Short digests that name a setting, and that outline a function.

Folders keep these, so a digest must never change. An outline sees only the type of a library's
object and the methods of a class; `inputs` sees the rest.
"""

import argparse
import dataclasses
import dis
import functools
import hashlib
import inspect
import numbers
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np

from jaxnet.core.added_fields import is_left_out

PLAIN_VALUE = types.NoneType | numbers.Number | str | bytes | PurePath | range
_HOMES = sysconfig.get_path("stdlib"), Path(__file__).parents[1]


def fingerprints(function: Callable[..., Any]) -> dict[str, str]:
    """A digest of a function's code, and of each value that it reads from outside, by name."""
    parts = _parts(function)
    return {name: fingerprint(part, (id(function),)) for name, part in parts.items()}


def fingerprint(value: Any, within: tuple[int, ...] = ()) -> str:
    """A digest of `value` that is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, PLAIN_VALUE):
        content = repr(value)
    elif id(value) in within:
        content = "itself"
    elif hasattr(value, "__array__") and not isinstance(value, type | Mapping):
        content = _array_digest(value)
    elif isinstance(value, set | frozenset):
        content = repr(sorted(map(fingerprint, value)))
    else:
        inner = (*within, id(value))
        content = repr(sorted((name, fingerprint(v, inner)) for name, v in _parts(value).items()))
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _parts(value: Any) -> dict[str, Any]:
    """What determines how `value` behaves. Of an object from a library, only the type is known."""
    if isinstance(value, Mapping):
        return {fingerprint(name): item for name, item in value.items()}
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    if isinstance(value, functools.partial):
        return _parts(value.func) | {"its first arguments": value.args} | value.keywords
    if isinstance(value, types.MethodType):
        return _parts(value.__func__) | {"self": value.__self__}
    if isinstance(value, types.CodeType):
        return {"steps": value.co_code, "constants": value.co_consts, "names": value.co_names}
    if isinstance(value, types.FunctionType) and is_users(value):
        return function_parts(value) | _globals_read(value) | {"its code": value.__code__}
    if isinstance(value, type) and is_users(value):
        methods = {name: item for name, item in vars(value).items() if inspect.isfunction(item)}
        return {"name": value.__name__} | methods
    if "__wrapped__" in dir(value) and not isinstance(value, type):
        return _parts(inspect.unwrap(value))
    if isinstance(value, types.FunctionType):
        return function_parts(value) | {"its code": value.__name__}
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return {"name": value.__name__}
    return {"its type": type(value)} | _attributes(value)


def function_parts(function: types.FunctionType) -> dict[str, Any]:
    defaults = {"its defaults": (function.__defaults__, function.__kwdefaults__)}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return defaults | {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _globals_read(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function loads, and what it may take from the user's own modules."""
    steps, scope = list(instructions(function.__code__)), function.__globals__
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & scope.keys()
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    read = {name: scope[name] for name in loaded}
    for name in loaded:
        if inspect.ismodule(module := scope[name]) and is_users(module):
            read |= {f"{name}.{a}": vars(module)[a] for a in attributes & vars(module).keys()}
    return read


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions(constant)


def _attributes(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if not is_left_out(value, name)}
    if hasattr(value, "tocoo"):
        matrix = value.tocoo()
        return {"shape": matrix.shape, "places": matrix.coords, "values": matrix.data}
    if isinstance(value, types.SimpleNamespace | argparse.Namespace) or is_users(type(value)):
        return dict(getattr(value, "__dict__", {}))
    return {}


def module_of(definition: Any) -> str:
    """The module that defines a function or class, whichever one a wrapper claims."""
    if inspect.isfunction(definition):
        return definition.__globals__.get("__name__", "")
    return definition.__name__ if inspect.ismodule(definition) else str(definition.__module__)


def is_users(definition: Any) -> bool:
    """Whether a function, class or module is the user's own, rather than a library's."""
    module = module_of(definition)
    if module == "__main__":  # whose file may be that of a launcher, such as pytest
        return True
    if module.partition(".")[0] in {"jaxnet", *sys.stdlib_module_names}:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not is_library_file(file)


@functools.cache
def is_library_file(file: str) -> bool:
    """Whether a file belongs to Python, to jaxnet or to an installed package."""
    path = Path(file)
    installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    return installed or any(map(path.is_relative_to, _HOMES))


def _array_digest(value: Any) -> str:
    if isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.dtype == object:
        return fingerprint(array.tolist())
    return f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
