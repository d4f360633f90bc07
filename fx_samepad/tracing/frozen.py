"""What a trace depends on besides its inputs, found by tracing again with that thing changed.

The graph then checks it. Where no check will do, the module whose code depends on it stays a leaf.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.autograd import Function

from ..capture.modes import ASSUMED, current_modes, query_name
from ..copying.rehearsal import RandomState
from ..copying.rollback import SavedState, buffers_put_back
from ..graph.nodes import checks
from ..graph.nodes.dialects import module_calls
from ..graph.sizes.values import may_be_tensor
from ..introspection.library import is_library
from ..introspection.references import own_attributes
from ..modules.scan import CodeScan
from .arguments import REQUIRED, Arguments, Comparison, NeedsDefaults, open_arguments
from .derivatives import has_plain_gradient
from .tracer import OWN_BACKWARD, Fixed, Frozen, IsLeaf, Recording, Untraceable, record, to_module

_MOST_VALUES_CHECKED = 16


class Tracing:
    """One attempt at a graph. The code gets the arguments in `fixed` as values, not as proxies.

    It raises `Frozen` for a module that has to become a leaf, and `NeedsDefaults` for arguments
    that have to be fixed too.
    """

    def __init__(
        self, model: nn.Module, is_leaf: IsLeaf, concrete_args: dict[str, Any], fixed: Fixed
    ) -> None:
        self._fixed = fixed
        self._model, self._is_leaf, self._concrete_args = model, is_leaf, concrete_args
        self._state = SavedState(model)
        self._records_buffers = False
        self._paths = {module: path for path, module in model.named_modules()}

    def graph(self) -> fx.GraphModule:
        self._recording = self._first_recording()
        scans = [CodeScan(module) for module in self._recording.entered]
        self._check_backwards(scans)
        self._check_queries(scans)
        self._check_type_tests(scans)
        modes = self._modes_that_matter(scans)
        proxied = open_arguments(self._model, [*self._concrete_args, *self._fixed])
        self._check_argument_types(scans, proxied)
        members = dict.fromkeys(member for scan in scans for member in scan.enum_members())
        excluded = Arguments(proxied, self._recording.graph, self._compare_with, members).excluded()

        gm = to_module(self._model, self._recording)
        self._check_stored_values(gm)
        for name, value, by_identity in excluded:
            checks.check_excluded(gm, name, value, by_identity)
        if modes:
            checks.check_modes(gm, modes)
        gm.recompile()
        return gm

    def _record(self, fixed: Fixed | None = None, **options: Any) -> Recording:
        is_leaf = self._is_leaf_as_before if fixed else self._is_leaf
        arguments, buffers = self._concrete_args, self._records_buffers
        fixed = {**self._fixed, **(fixed or {})}
        return record(self._model, is_leaf, arguments, buffers, fixed=fixed, **options)

    def _is_leaf_as_before(self, module: nn.Module) -> bool:
        """A module may be a leaf only because it is given an optional argument."""
        return self._paths.get(module) in module_calls(self._recording.graph) or self._is_leaf(
            module
        )

    def _first_recording(self) -> Recording:
        """torch.fx runs an op on buffers alone there and then, and keeps its result as a constant.

        Where that has happened, a second trace records such ops, unless the code needs values.
        """
        with buffers_put_back(self._model) as changed:
            recording = self._repeatable()
        if not (changed or recording.made):
            return recording
        self._records_buffers = True
        try:
            with buffers_put_back(self._model):
                return self._repeatable()
        except Untraceable:
            self._records_buffers = False
        for module in self._paths:
            if any(buffer is old for buffer in module.buffers(recurse=False) for old in changed):
                raise Frozen(module, "it both changes a buffer and reads values into Python")
        return recording

    def _repeatable(self) -> Recording:
        """A trace stands for every call only if the next call would do the same."""
        with self._state.put_back():
            before = RandomState.now()
            recording = self._record()
            if RandomState.now() != before:
                self._find_draws()
            if writers := self._state.changed_modules():
                numbers = self._state.numbers()
                if self._differs(recording) or self._state.numbers() != numbers:
                    raise Frozen(writers[-1], "it keeps state from one call to the next")
        return recording

    def _find_draws(self) -> None:
        @contextlib.contextmanager
        def watch(module: nn.Module) -> Iterator[None]:
            before = RandomState.now()
            yield
            if RandomState.now() != before:
                raise Frozen(module, "it draws random numbers that follow from no input")

        with self._state.put_back():
            self._record(watch=watch)

    def _compare(self, recording: Recording, fixed: Fixed) -> Comparison:
        # With a value in place of a proxy, some calls are made in Python and are not recorded.
        expected = None if fixed else recording.calls
        try:
            with buffers_put_back(self._model) as changed:
                other = self._record(fixed, expected=expected)
        except Frozen:
            return Comparison.DIFFERS
        except Untraceable as failure:
            met_a_branch = isinstance(failure.__cause__, fx.proxy.TraceError)
            return Comparison.DIFFERS if met_a_branch else Comparison.FAILS
        is_alike = not changed and recording.equals(other, {**self._fixed, **fixed})
        return Comparison.ALIKE if is_alike else Comparison.DIFFERS

    def _differs(self, recording: Recording) -> bool:
        return self._compare(recording, {}) is not Comparison.ALIKE

    def _compare_with(self, fixed: Fixed) -> Comparison:
        with self._state.put_back():
            return self._compare(self._recording, fixed)

    def _matters(self, change: contextlib.AbstractContextManager[object]) -> bool:
        with self._state.put_back(), change:
            return self._differs(self._recording)

    def _modes_that_matter(self, scans: list[CodeScan]) -> dict[str, bool]:
        readers = [self._model]
        for scan in scans:
            if "training" in scan.names or any("training" in s.strings for s in scan.mentions):
                holders = {access.holder for access in scan.accesses(["training"])}
                named = [child for name, child in scan.module.named_children() if name in holders]
                readers += [scan.module, *named]
        if len(readers) == 1:
            return {}
        others = {not module.training for module in readers}
        if not any(self._matters(_in_mode(self._paths, training)) for training in others):
            return {}
        return {self._paths[module]: module.training for module in readers}

    def _check_backwards(self, scans: list[CodeScan]) -> None:
        """The tracer misses a call of an `apply` that was fetched earlier, as a global may be."""
        for scan in scans:
            functions = _functions_bound_in(scan)
            ran_another = not functions and scan.module in self._recording.run_functions
            if ran_another or not all(map(has_plain_gradient, functions)):
                raise Frozen(scan.module, OWN_BACKWARD)

    def _check_queries(self, scans: list[CodeScan]) -> None:
        askers: dict[Callable[..., bool], list[CodeScan]] = {}
        for scan in scans:
            for query in filter(_is_query, scan.values.values()):
                askers.setdefault(query, []).append(scan)
        trials = [[query] for query in askers] + [list(askers)] * (len(askers) > 1)
        for queries in trials:
            involved = [scan for query in queries for scan in askers[query]]
            if self._matters(_answering_otherwise(queries, involved)):
                # A module comes after its ancestors, so this is the least that can stay whole.
                innermost = max(involved, key=scans.index).module
                raise Frozen(innermost, f"it branches on {queries[0].__name__}()")

    def _check_type_tests(self, scans: list[CodeScan]) -> None:
        """A proxy is no tensor to `isinstance`."""
        involved = [scan for scan in scans if _tests_for_tensors(scan)]
        if involved and self._matters(_taking_proxies_for_tensors(involved)):
            for scan in reversed(involved):
                if self._matters(_taking_proxies_for_tensors([scan])):
                    raise Frozen(scan.module, "it tests whether a value is a tensor")

    def _check_argument_types(self, scans: list[CodeScan], defaults: dict[str, object]) -> None:
        """A proxy is no number or tuple either, whatever the argument is at a later call."""
        involved, tested = [scan for scan in scans if "isinstance" in scan.names], set()

        def is_instance(value: object, kinds: Any) -> bool:
            is_argument = isinstance(value, fx.Proxy) and value.node.op == "placeholder"
            if is_argument and not isinstance(torch.empty(0), kinds):
                tested.add(value.node.target)  # type: ignore[attr-defined]
            return isinstance(value, kinds)

        optional = [name for name in list(defaults)[1:] if defaults[name] is not REQUIRED]
        if involved and optional:
            self._matters(_with_isinstance(is_instance, involved))
        if names := [name for name in optional if name in tested]:
            raise NeedsDefaults(names)

    def _check_stored_values(self, gm: fx.GraphModule) -> None:
        for path, tensor in self._model.state_dict(keep_vars=True).items():
            if id(tensor) in self._recording.read_tensors:
                if tensor.numel() > _MOST_VALUES_CHECKED or tensor.isnan().any():
                    holder = self._model.get_submodule(path.rpartition(".")[0])
                    raise Frozen(holder, f"it reads the values of {path} into Python")
                checks.check_values(gm, path, tensor)


def _functions_bound_in(scan: CodeScan) -> list[type[Function]]:
    routines = filter(inspect.isroutine, scan.values.values())
    owners: list[Any] = [getattr(routine, "__self__", None) for routine in routines]
    return [kind for kind in owners if issubclass(type(kind), type) and issubclass(kind, Function)]


def _is_query(value: object) -> bool:
    """Whether it tells a mode. `is_scripting()` only picks a spelling, as a graph does too."""
    return query_name(value) is not None and value is not torch.jit.is_scripting


@contextlib.contextmanager
def _in_mode(modules: Collection[nn.Module], training: bool) -> Iterator[None]:
    """A user's own `train` may do more than set the flag, and a graph would not call it."""
    before = [module.training for module in modules]
    try:
        for module in modules:
            module.training = training
        yield
    finally:
        for module, mode in zip(modules, before, strict=True):
            module.training = mode


@contextlib.contextmanager
def _answering_otherwise(
    queries: list[Callable[..., bool]], scans: list[CodeScan]
) -> Iterator[None]:
    """Swap the functions wherever the code finds them, as torch.fx does with those of `math`."""
    names = tuple(f"{query_name(query)}(" for query in queries)
    for_proofs = {mode: not now for mode, now in current_modes().items() if mode.startswith(names)}
    with contextlib.ExitStack() as patches:
        patches.callback(ASSUMED.reset, ASSUMED.set(for_proofs))
        for scan in scans:
            for scope in _namespaces(scan):
                for name in scan.names & scope.keys():
                    if any(scope[name] is query for query in queries):
                        patches.callback(scope.__setitem__, name, scope[name])
                        scope[name] = _opposite(scope[name])
        yield


def _tests_for_tensors(scan: CodeScan) -> bool:
    by_class = "isinstance" in scan.names and id(torch.Tensor) in scan.values
    return by_class or id(torch.is_tensor) in scan.values


def _taking_proxies_for_tensors(scans: list[CodeScan]) -> contextlib.AbstractContextManager[None]:
    def is_instance(value: object, kinds: Any) -> bool:
        is_tensor = isinstance(value, fx.Proxy) and may_be_tensor(value.node)
        return isinstance(value, kinds) or (is_tensor and isinstance(torch.empty(0), kinds))

    return _with_isinstance(is_instance, scans)


@contextlib.contextmanager
def _with_isinstance(is_instance: Callable[..., bool], scans: list[CodeScan]) -> Iterator[None]:
    functions = [value for scan in scans for value in scan.values.values()]
    homes = [value.__globals__ for value in functions if _is_users_function(value)]
    with contextlib.ExitStack() as patches:
        for names in [*homes, torch.is_tensor.__globals__]:
            if "isinstance" not in names:
                names["isinstance"] = is_instance
                patches.callback(names.pop, "isinstance")
        yield


def _is_users_function(value: object) -> bool:
    return type(value) is types.FunctionType and not is_library(value)


def _namespaces(scan: CodeScan) -> Iterator[dict[str, Any]]:
    for value in scan.values.values():
        if issubclass(type(value), types.ModuleType):
            yield own_attributes(value)
        elif _is_users_function(value):
            yield value.__globals__


def _opposite(query: Callable[..., bool]) -> Callable[..., bool]:
    thread = threading.get_ident()

    @functools.wraps(query)
    def answer(*args: object) -> bool:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        is_users = caller.partition(".")[0] not in ("torch", "fx_samepad")
        return query(*args) != (is_users and threading.get_ident() == thread)

    return answer
