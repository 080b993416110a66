"""Everything in memory that a function's results may depend on, as digests by path.

A path such as "helper/OPTIONS/'tau'" leads from the function to one value that it can reach.
"""

import collections
import contextlib
import copyreg
import dataclasses
import dis
import functools
import importlib
import importlib.util
import inspect
import io
import os
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxnet.sweeps.fingerprints import (
    PLAIN_VALUE,
    fingerprint,
    function_parts,
    instructions,
    is_library_file,
    is_users,
    module_of,
)
from jaxnet.sweeps.input_files import package_digest

UNREADABLE = "?"

_COLLECTIONS = list | set | collections.deque
# These hold nothing that a result is computed from.
_INERT = (type(threading.Lock()), type(threading.RLock()), threading.local, jax.Device)
_MOST_ENTRIES = 200  # a larger dict gets one digest, to keep the manifest small


class Inputs:
    """The digests of all that some named values hold or read, and the texts among them."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.texts: set[str] = set()
        self.digests: dict[str, str] = {}
        for name, value in values.items():
            try:
                self.digests |= dict(self._walk(value, name, collections.ChainMap()))
            except RecursionError:
                self.digests[name] = UNREADABLE

    def _walk(
        self, value: Any, path: str, seen: collections.ChainMap[int, Any]
    ) -> Iterator[tuple[str, str]]:
        if isinstance(value, str | os.PathLike):
            self.texts.add(str(value))
        if isinstance(value, PLAIN_VALUE | np.generic) or _is_array(value):
            yield path, fingerprint(value)
            return
        if id(value) in seen:
            yield path, fingerprint(seen[id(value)][0])
            return
        if not isinstance(value, tuple | frozenset):  # which Python shares as it pleases
            seen[id(value)] = path, value  # held, so that no other value gets its id
        try:
            parts = _parts(value)
        except Exception:  # each library refuses to be copied in its own way
            yield path, UNREADABLE
            return

        size = f"{len(value)}:" if isinstance(value, _COLLECTIONS | dict) else ""
        size = f"dict {size}" if isinstance(value, dict) else size
        if _has_own_paths(value) and len(parts) <= _MOST_ENTRIES:
            yield path, size + fingerprint(repr(list(parts)))
            for name, part in parts.items():
                yield from self._walk(part, f"{path}/{name}", seen)
            return
        inner = seen.new_child()
        found = [leaf for name, part in parts.items() for leaf in self._walk(part, name, inner)]
        unreadable = any(digest == UNREADABLE for _, digest in found)
        yield path, UNREADABLE if unreadable else size + fingerprint(repr(found))


def was_filled(before: str, after: str) -> bool:
    """Whether two digests are of a collection that began empty, as a log or a cache does."""
    return before.startswith(("0:", "dict 0:")) and after != before


def _is_array(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return not value.is_deleted()
    return type(value) in (np.ndarray, np.memmap) and value.dtype != object


def _has_own_paths(value: Any) -> bool:
    """Whether a value's parts are told apart, so that a log among them doesn't hide the rest."""
    containers = dict | types.SimpleNamespace | types.ModuleType
    return callable(value) or isinstance(value, containers) or is_users(type(value))


def _parts(value: Any) -> dict[str, Any]:
    """What determines how `value` behaves. Raises if that can't be known."""
    if type(value) in (list, tuple, collections.deque):
        return {str(index): item for index, item in enumerate(value)}
    if type(value) in (set, frozenset):
        return {str(index): item for index, item in enumerate(sorted(value, key=fingerprint))}
    if type(value) in (dict, types.MappingProxyType):
        return {_key(name): item for name, item in value.items()}
    if isinstance(value, types.CodeType):
        names = value.co_names, value.co_freevars, value.co_varnames
        return {"steps": value.co_code + value.co_exceptiontable, "uses": (names, value.co_consts)}
    if isinstance(value, types.ModuleType):
        return {"its name": value.__name__} | (_members(value) if is_users(value) else _home(value))
    if isinstance(value, type) and is_users(value):
        return {"its name": value.__name__, "its bases": value.__bases__} | _members(value)
    if isinstance(value, types.FunctionType) and is_users(value):
        own = {"its code": value.__code__} | _public(vars(value))
        return own | function_parts(value) | _read_by(value)
    if isinstance(value, type) or _is_from_library(value):
        return {"its name": value.__name__} | _home(value)
    if isinstance(value, types.FunctionType):
        return {"its name": value.__code__.co_qualname} | _home(value) | function_parts(value)
    if isinstance(value, types.MethodType):
        return {"its function": value.__func__, "self": value.__self__}
    if isinstance(value, functools.partial):
        return {"its function": value.func, "its arguments": (value.args, value.keywords)}
    if isinstance(value, property):
        return {"get": value.fget, "set": value.fset}
    if isinstance(value, functools.cached_property):
        return {"get": value.func}
    return {"its type": type(value)} | _state(value)


def _state(value: Any) -> dict[str, Any]:
    """What an object holds: as a rule, what a copy of it would be made from."""
    if _is_inert(value):
        return {}
    if isinstance(value, xr.Dataset | xr.DataArray):
        return {"its content": value.to_dict(data="array")}
    if hasattr(value, "tocoo"):
        return {"its entries": fingerprint(value)}
    # What a cached property holds follows from the rest.
    held = {
        name: item
        for name, item in _public(getattr(value, "__dict__", {})).items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }
    if "__wrapped__" in dir(value) and not is_users(type(value)):
        rules = {name: item for name, item in held.items() if callable(item)}
        return rules | {"its function": value.__wrapped__}
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)} | held
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    except TypeError:
        return {"its values": value.__array__()}
    if isinstance(recipe, str):
        return {"its name": recipe}
    padded: list[Any] = [*recipe, None, None, None]
    arguments, state, items, entries = padded[1:5]
    if is_users(type(value)) or isinstance(value, types.SimpleNamespace):
        # Its attributes get paths of their own.
        state = None if state is None or isinstance(state, dict) else state
    else:
        held = {}
    rest = {"its arguments": arguments, "its state": state, "its items": list(items or ())}
    return held | rest | {_key(name): item for name, item in entries or ()}


def _is_inert(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return value in (sys.stdout, sys.stderr) or not value.readable()
    # NumPy's shared generator, which SciPy's distributions hold, starts anew in every process.
    return isinstance(value, _INERT) or value is getattr(np.random.random, "__self__", None)


def _key(name: Any) -> str:
    return repr(name) if isinstance(name, PLAIN_VALUE) else fingerprint(name)


def _public(names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in names.items() if not name.startswith("__")}


def _members(owner: type | types.ModuleType) -> dict[str, Any]:
    """What a class or module defines, without Python's own bookkeeping."""
    return {
        name: item
        for name, item in sorted(vars(owner).items())
        if name != "_abc_impl" and (not name.startswith("__") or callable(item))
    }


def _is_from_library(value: Any) -> bool:
    """Whether a library offers this very function under its name."""
    if not callable(value) or not isinstance(name := getattr(value, "__name__", None), str):
        return False
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return module is not None and not is_users(module) and vars(module).get(name) is value


def _home(definition: Any) -> dict[str, str]:
    """The source of the installed package that defines something, which may be the user's own."""
    digest = package_digest(module_of(definition).partition(".")[0])
    return {"its package": digest} if digest else {}


def _read_by(function: types.FunctionType) -> dict[str, Any]:
    """The globals, imports and environment variables that a function's code names."""
    steps = [step for step in instructions(function.__code__) if step.opname != "EXTENDED_ARG"]
    scope, read = function.__globals__, {}
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            read |= _imported(step.argval, steps[index - 2].argval, scope.get("__package__"))
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            if step.argval in scope:
                read |= _followed(step.argval, scope[step.argval], steps[index + 1 :])
            elif step.argval in ("globals", "eval", "exec"):
                read["its globals"] = _public(scope)
    words = {step.argval for step in steps if isinstance(step.argval, str)}
    if words & {"environ", "getenv"}:
        words |= {value for value in read.values() if isinstance(value, str)}
        read["the environment"] = sorted(item for item in os.environ.items() if item[0] in words)
    if "argv" in words:
        read["the command line"] = sys.argv[1:]
    return {name: value for name, value in read.items() if value is not os.environ}


def _followed(name: str, value: Any, steps: list[dis.Instruction]) -> dict[str, Any]:
    """Of one of the user's modules, only the attribute that the next steps take from it."""
    for step in steps:
        if not (inspect.ismodule(value) and is_users(value)):
            break
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or step.argval not in vars(value):
            break
        name, value = f"{name}.{step.argval}", vars(value)[step.argval]
    return {name: value}


def _imported(name: str, level: int, package: str | None) -> dict[str, Any]:
    """A module of the user's that a function imports when it runs."""
    with contextlib.suppress(ImportError, ValueError):
        name = importlib.util.resolve_name("." * level + name, package)
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec and (not is_library_file(spec.origin or "") or package_digest(spec.name)):
            return {name: importlib.import_module(name)}
    return {}
