"""Tracing a converted module, or one leaf of a graph, with chosen modules kept as leaves."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from ..capture.modes import query_name
from ..graph.emitting.no_grad import detach_region, undetachable
from ..graph.nodes.checks import OMITTED, function_called_by, keep_function_calls
from ..graph.nodes.dialects import NAME, fetch
from ..graph.nodes.effects import is_library_call
from ..graph.nodes.leaves import is_layer
from ..introspection.mentions import IdentityTest
from ..introspection.user_code import forward_of
from ..modules.conversion import conversion_of
from ..modules.dispatch import find_program
from ..modules.scan import CodeScan
from ..nn.hooks import carry_observers, refresh_weights
from ..trees import leaves_of
from .derivatives import Context, has_plain_gradient
from .signatures import call_as_a_user_would, has_containers, is_literal
from .writes import BufferProxy, LostWrite, Proxy, copy_written_constants, keep_writes

IsLeaf = Callable[[nn.Module], bool]
# A context around the code of each module that is traced through.
Watch = Callable[[nn.Module], contextlib.AbstractContextManager[object]]
# Arguments by name, with the values that a trace gives the code in place of their proxies.
Fixed = Mapping[str, object]

OWN_BACKWARD = "it calls an autograd.Function with its own backward"

_ANNOTATIONS: dict[str, object] = {kind.__name__: kind for kind in (Tensor, int, float, bool)}
_ANNOTATIONS |= dict.fromkeys(("Tensor|None", "Optional[Tensor]"), Tensor | None)
_READ_NO_VALUES = frozenset(
    "size sym_size dim numel stride is_floating_point is_contiguous __len__ __hash__".split()
)


class Untraceable(Exception):
    """torch.fx failed in `module`, the innermost one. The cause is torch's error."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


class Frozen(Exception):
    """A trace through `module` would compute something else at a later call."""

    def __init__(self, module: nn.Module, reason: str) -> None:
        super().__init__(reason)
        self.module = module


class _Tracer(fx.Tracer):
    def __init__(
        self, is_leaf: IsLeaf, watch: Watch, expected: list[str] | None, fixed: Fixed
    ) -> None:
        super().__init__()
        self._fixed, self._is_spread = fixed, False
        self._is_leaf, self._watch, self._expected = is_leaf, watch, expected
        self.calls: list[str] = []
        self._running: list[nn.Module] = []
        self._autocast = _autocast_state()
        self.failed_in: nn.Module | None = None
        self.observer = _Observer()
        self.entered: dict[nn.Module, None] = {}
        self.without_grad: dict[fx.Node, nn.Module] = {}
        self.run_functions: dict[nn.Module, None] = {}
        self._has_plain_gradient = functools.cache(has_plain_gradient)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_layer(m) or self._is_leaf(m) or super().is_leaf_module(m, module_qualified_name)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if node.op == "get_attr" and self.proxy_buffer_attributes:
            buffer = self._buffers.get(str(node.target))
            if buffer is not None:
                proxy = BufferProxy(node, self)
                proxy.shape = buffer.shape
                return proxy
        return Proxy(node, self)

    @functools.cached_property
    def _buffers(self) -> dict[str, Tensor]:
        return dict(self.root.named_buffers())

    def create_proxy(self, kind: str, target: Any, args: Any, *rest: Any, **keywords: Any) -> Any:
        # A decorator may treat a default that is passed otherwise than one that is left out.
        if kind == "placeholder" and args:
            is_omitted = self._is_spread and self._fixed.get(target, ...) is args[0]
            args = (OMITTED,) if is_omitted or not is_literal(args) else args
        return super().create_proxy(kind, target, args, *rest, **keywords)

    def create_node(self, kind: str, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(kind, *args, **kwargs)
        if kind.startswith("call") and self._running:
            module, position = self._running[-1], len(self.calls)
            self.calls.append(f"{node.target}{fx.map_arg((node.args, node.kwargs), _nothing)}")
            if self._expected and self._expected[position : position + 1] != self.calls[-1:]:
                raise Frozen(module, "it makes other calls")
            if _autocast_state() != self._autocast:
                raise Frozen(module, "it switches autocast")
            if self.observer.grad_is_off or torch.is_inference_mode_enabled():
                self.without_grad[node] = module
            elif not torch.is_grad_enabled():
                self.run_functions[module] = None
        return node

    @contextlib.contextmanager
    def _inside(self, module: nn.Module) -> Iterator[None]:
        self.entered[module] = None
        self._running.append(module)
        try:
            with self._watch(module):
                yield
        except LostWrite as why:
            raise Frozen(module, str(why)) from None
        except Exception:
            if self.failed_in is None:
                self.failed_in = module
            raise
        finally:
            self._running.pop()

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> object:
        if self._running and self._is_leaf(m) and _may_notice_copies(m, (*args, *kwargs.values())):
            raise Frozen(self._running[-1], "a child may test one of its arguments with `is`")
        if is_given_an_option(m, args, kwargs):
            return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)

        def traced_through(*args: object, **kwargs: object) -> object:
            with self._inside(m):
                return forward(*args, **kwargs)

        return super().call_module(m, traced_through, args, kwargs)

    def call_function(self, function: type[Function], args: Any, kwargs: Any) -> object:
        """Record an `autograd.Function` as one call, unless its `forward` says all."""
        if self._has_plain_gradient(function):
            return function.forward(Context(), *args, **kwargs)
        has_settings = not all(isinstance(leaf, fx.Proxy) for leaf in leaves_of((args, kwargs)))
        if has_settings and self._running[-1] is not self.root:
            raise Frozen(self._running[-1], OWN_BACKWARD)  # a leaf follows a factor that is edited
        try:
            return self.create_proxy("call_function", function.apply, args, kwargs)
        except NotImplementedError:  # no node can hold one of its arguments
            raise Frozen(self._running[-1], OWN_BACKWARD) from None

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        # fx rewrites a function with `**kwargs` to take them by position, which breaks a decorator.
        inner = inspect.unwrap(root_fn)
        is_spread = inner is not root_fn and not has_containers(concrete_args)
        analysed, self._is_spread = inner if is_spread else root_fn, is_spread
        forward, args = super().create_args_for_root(analysed, is_module, concrete_args)
        if is_spread:
            forward = functools.wraps(inner)(functools.partial(call_as_a_user_would, root_fn))

        @functools.wraps(forward)
        def with_fresh_weights(*values: object) -> object:
            refresh_weights(self.root)  # fx calls the root's `forward` without its hooks
            with self._inside(self.root):
                return forward(*map(self._argument, values))

        return with_fresh_weights, args

    def _argument(self, value: object) -> object:
        if isinstance(value, fx.Proxy):
            name = str(value.node.target)
            if name in self._fixed:
                return {} if name.startswith("**") else self._fixed[name]  # code may add to it
        return value


@contextlib.contextmanager
def _seeing_functions() -> Iterator[None]:
    """Hand each call of an `autograd.Function` on proxies to their tracer. fx has no such hook."""
    original = inspect.getattr_static(Function, "apply")

    def apply(function: type[Function], *args: object, **kwargs: object) -> object:
        for leaf in leaves_of((args, kwargs)):
            if isinstance(leaf, fx.Proxy) and isinstance(leaf.tracer, _Tracer):
                return leaf.tracer.call_function(function, args, kwargs)
        return original.__get__(None, function)(*args, **kwargs)

    with mock.patch.object(Function, "apply", classmethod(apply)):
        yield


def _nothing(_node: fx.Node) -> None:
    return None


def _autocast_state() -> list[object]:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return [(device, torch.get_autocast_dtype(device)) for device in devices]


class _Observer(TorchFunctionMode):
    """Sees the calls of torch that a trace does not record."""

    def __init__(self) -> None:
        super().__init__()
        self.read_tensors: dict[int, Tensor] = {}  # real ones, by their ids
        self.grad_is_off = False  # by the code's own switch, and not an `autograd.Function`

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "_set_grad_enabled":
            self.grad_is_off = not args[0]
        is_metadata = name in _READ_NO_VALUES or (name == "__get__" and type(result) is not Tensor)
        if not (is_metadata or isinstance(result, fx.Proxy)):
            operands = leaves_of((args, kwargs))
            self.read_tensors.update((id(x), x) for x in operands if isinstance(x, Tensor))
        return result


@dataclass(frozen=True)
class Recording:
    """One trace. The model may be put back as it was, since this holds what tracing added."""

    graph: fx.Graph
    attributes: dict[str, object]  # the value of each `get_attr`, by its target
    made: list[str]  # the targets that tracing made up, for tensors that the code made
    entered: list[nn.Module]  # the modules whose code ran, each after its caller
    run_functions: list[nn.Module]  # those of them that ran an `autograd.Function` unseen
    read_tensors: dict[int, Tensor]  # by their ids
    calls: list[str]  # as the code made them, with their constant arguments

    def equals(self, other: Recording, fixed: Fixed) -> bool:
        """`other` was traced with the arguments in `fixed`."""
        steps = self._steps(fixed), other._steps(fixed)
        flat, other_flat = map(leaves_of, steps)
        return len(flat) == len(other_flat) and all(map(_is_same, flat, other_flat))

    def _steps(self, fixed: Fixed) -> list[object]:
        """The calls that the code made, with numbers and values in place of nodes."""
        names: dict[fx.Node, Any] = {}
        steps: list[object] = []
        constants: set[fx.Node] = set()
        for node in self.graph.nodes:
            operands = fx.map_arg((node.args, node.kwargs), lambda operand: names.get(operand, ...))
            if node.op == "placeholder":
                names[node] = fixed.get(str(node.target), node.target)
                is_constant = node.target in fixed
            elif node.op == "get_attr":
                names[node] = self.attributes[str(node.target)]
                is_constant = node.target in self.made
            else:
                # The trace that had the value in place of a proxy did `scale + 1` in Python.
                is_constant = bool(fixed) and constants.issuperset(node.all_input_nodes)
                names[node] = _evaluated(node, *operands) if is_constant else NotImplemented
                if names[node] is NotImplemented:
                    names[node], is_constant = f"step {len(steps)}", False
                    steps.append((node.op, node.target, operands))
            if is_constant:
                constants.add(node)
        return steps


def _evaluated(node: fx.Node, args: Any, kwargs: Any) -> object:
    """The result of a call on copies of constants, or `NotImplemented`."""
    if node.op not in ("call_function", "call_method") or not is_library_call(node):
        return NotImplemented
    try:
        args, kwargs = copy.deepcopy((args, kwargs))
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception:  # the other trace shows whether the model raises too
        return NotImplemented


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or (first.dtype == second.dtype and torch.equal(first, second))
    if isinstance(first, slice) and isinstance(second, slice):
        return repr(first) == repr(second)
    return type(first) is type(second) and (first is second or bool(first == second))


def _scans_of(leaf: nn.Module) -> Iterator[CodeScan]:
    """Scan all the code that a call of the leaf may run, which includes that of its parts."""
    return map(CodeScan, leaf.modules())


def _may_notice_copies(leaf: nn.Module, arguments: tuple[object, ...]) -> bool:
    """A graph builds each container and dataclass anew, which an `is` in a leaf could tell."""
    if not any(isinstance(each, list | tuple | dict) or is_dataclass(each) for each in arguments):
        return False
    functions = (mentions for scan in _scans_of(leaf) for mentions in scan.mentions)
    return any(IdentityTest.LOCAL in function.identity_tests for function in functions)


def is_given_an_option(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether a converted module is given an optional input of the graph, and has no proof for it.

    A trace would take that input to be given, and so follow the user's code for a cache.
    """
    conversion, forward = conversion_of(module), forward_of(module)
    nodes = [value.node for value in (*args, *kwargs.values()) if isinstance(value, fx.Proxy)]
    has_option = any(node.op == "placeholder" and node.args == (None,) for node in nodes)
    if not (conversion and has_option and isinstance(forward, types.FunctionType)):
        return False
    return find_program(module, forward, args, kwargs, for_fx=True) is None


def record(
    model: nn.Module,
    is_leaf: IsLeaf,
    concrete_args: dict[str, Any],
    buffers: bool = False,
    watch: Watch = contextlib.nullcontext,
    expected: list[str] | None = None,
    fixed: Fixed | None = None,
) -> Recording:
    """With `buffers`, ops on buffers alone are recorded too. torch.fx would run them.

    A trace that is only for comparison ends at the first call that is not `expected`.
    """
    known = set(vars(model))
    tracer = _Tracer(is_leaf, watch, expected, fixed or {})
    tracer.proxy_buffer_attributes = buffers
    try:
        # The graph serves every grad mode, so only the code's own switches may show.
        with torch.inference_mode(False), torch.enable_grad(), tracer.observer, _seeing_functions():
            graph = tracer.trace(model, concrete_args or None)
    except Frozen:
        raise
    except Exception as error:
        raise Untraceable(model if tracer.failed_in is None else tracer.failed_in) from error
    # A pickled graph names its tracer, and has to load where this package is missing.
    graph._tracer_cls = fx.Tracer
    targets = [str(node.target) for node in graph.find_nodes(op="get_attr")]
    made = [target for target in targets if target in vars(model).keys() - known]
    keep_writes(model, graph, tracer.without_grad)
    _keep_gradients(model, graph, tracer)
    attributes = {target: _stored_at(model, target) for target in targets}
    return Recording(
        graph,
        attributes,
        made,
        entered=list(tracer.entered),
        run_functions=list(tracer.run_functions),
        read_tensors=tracer.observer.read_tensors,
        calls=tracer.calls,
    )


def _stored_at(model: nn.Module, target: str) -> object:
    """Only a constant's value is needed. To fetch a weight might run its parametrization."""
    return vars(model).get(target, target)


def _keep_gradients(model: nn.Module, graph: fx.Graph, tracer: _Tracer) -> None:
    for node in undetachable(model, graph, tracer.without_grad):
        raise Frozen(tracer.without_grad[node], "it may hand a tensor on under no_grad")
    for node, caller in tracer.without_grad.items():
        if node.op == "call_module" and _asks_for_grad_mode(fetch(model, node.target)):
            raise Frozen(caller, "it switches gradients off around a module that asks for them")
    if tracer.without_grad:
        detach_region(model, graph, tracer.without_grad)


def _asks_for_grad_mode(leaf: nn.Module) -> bool:
    """A graph only detaches the result of a leaf, which so runs in the mode of the whole call."""
    names: set[str] = set()
    for scan in _scans_of(leaf):
        queries = filter(query_name, scan.values.values())  # under whatever name the code has them
        names |= scan.names | {query.__name__ for query in queries}
    return not names.isdisjoint({"is_grad_enabled", "is_inference_mode_enabled"})


def to_module(model: nn.Module, recording: Recording) -> fx.GraphModule:
    keys = set(model.state_dict(keep_vars=True))
    constants = {name: recording.attributes[name] for name in recording.made}
    vars(model).update(constants)
    try:
        gm = fx.GraphModule(model, recording.graph, type(model).__name__)
    finally:
        for name in constants:
            del vars(model)[name]
    carry_observers(model, gm)
    _carry_state(model, gm, keys)
    copy_written_constants(gm, recording.made)
    keep_function_calls(gm)
    return gm


def resolve_annotations(gm: fx.GraphModule) -> None:
    """fx keeps a postponed annotation as text, under a name that TorchScript rejects."""
    for node in gm.graph.nodes:
        if isinstance(node.type, str):
            node.type = _ANNOTATIONS.get(node.type.replace("torch.", "").replace(" ", ""))


def _carry_state(original: nn.Module, target: nn.Module, keys: set[str], prefix: str = "") -> None:
    """Give a GraphModule the `state_dict` of its original: tracing drops what no node uses.

    Each entry is taken out and put back, so that the order is the original's too.
    """
    target.training = original.training
    for name, parameter in original._parameters.items():
        if parameter is not None:
            target._parameters.pop(name, None)
            target._parameters[name] = parameter
    for name, buffer in original._buffers.items():
        if prefix + name in keys:
            target._buffers.pop(name, None)
            target._buffers[name] = buffer
    target._non_persistent_buffers_set.update(n for n in target._buffers if prefix + n not in keys)
    for name, child in original._modules.items():
        part = target._modules.pop(name, None)
        if child is None or (part is None and not child.state_dict(keep_vars=True)):
            continue
        part = target._modules[name] = nn.Module() if part is None else part
        if part is not child:
            _carry_state(child, part, keys, f"{prefix}{name}.")


class _Caller(nn.Module):
    """A root to trace, which calls `callee` with the arguments that a node gave it."""

    def __init__(self, callee: nn.Module, node: fx.Node) -> None:
        super().__init__()
        self.callee, self._node = callee, node
        self.stand_ins: dict[fx.Node, Any] = {}

    def forward(self, inputs: Any) -> object:
        for index, operand in enumerate(self._node.all_input_nodes):
            self.stand_ins[operand] = inputs[index]
        args, kwargs = fx.map_arg((self._node.args, self._node.kwargs), self.stand_ins.__getitem__)
        return self.callee(*args, **kwargs)


def inline(gm: fx.GraphModule, node: fx.Node, is_leaf: IsLeaf) -> None:
    """Replace the call of a leaf with its own graph, if it can be traced."""
    caller = _Caller(gm.get_submodule(str(node.target)), node)
    try:
        recording = record(caller, is_leaf, {})
    except Exception:  # the user made it a leaf, perhaps for this reason
        return
    graph = recording.graph
    if recording.run_functions or any(map(function_called_by, graph.nodes)):
        return
    named = [part for part in graph.nodes if part.op in ("get_attr", "call_module")]
    if not all(part.target.startswith("callee.") for part in named):
        return  # it made a constant, which the graph's module does not hold
    for part in named:
        part.target = f"{node.target}{part.target.removeprefix('callee')}"
    for part in graph.nodes:
        part.meta.pop("nn_module_stack", None)
        part.meta[NAME] = node.target

    known = {proxy.node: operand for operand, proxy in caller.stand_ins.items()}
    known[next(iter(graph.nodes))] = node  # the placeholder, which nothing copied reads
    with gm.graph.inserting_before(node):
        result = gm.graph.graph_copy(graph, known)
    # The result may be a tuple of nodes, which `replace_all_uses_with` does not take.
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda value: result if value is node else value
        )
    gm.graph.erase_node(node)
