"""What proved code does with the module's tree: the children that it calls, the tensors it uses.

A pad module is run, so that its pad is seen, and so is a child that the config inlines. A call of
any other child is recorded. Of torch's own layers the proof knows what they return; any other child
is unseen code, which may return anything and may change whatever it can reach.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ...core.spell import spell_pads
from ...graph.nodes.dialects import MODULE_SETTINGS, fetch
from ...graph.nodes.leaves import (
    CALL_PATH,
    is_known_layer,
    is_layer,
    pad_module_mode,
    parametrizations_of,
    planner_of,
    runs_as,
)
from ...introspection.library import is_library
from ...introspection.user_code import CONVERSION
from ...nn.hooks import hooks_of, is_intercepted, is_observed, wrapper_of
from ...nn.pad import Pad
from ...nn.planner import measure
from ...nn.values import real_tensor
from .. import refusals
from ..symbolic.config import MADE_IN_CODE
from ..symbolic.integers import may_hold_sizes
from ..symbolic.tensors import Certainty, TensorInfo, TensorProxy
from .base import Builder
from .objects import ProxyTarget
from .reads import Source
from .tree import STORES, Member, Tree

# What the graph pass reads of such a layer.
_SETTINGS = (*MODULE_SETTINGS, "inplace")


class Children:
    def __init__(self, builder: Builder, tree: Tree) -> None:
        self._builder, self._tree, self._recorder = builder, tree, builder.recorder
        self._reads, self._side_effects = builder.reads, builder.side_effects
        self._state = builder.recorder.state
        self._guarded: set[tuple[Source, bool]] = set()
        self._recorder.integers.on_floats = self._guard_default_dtype

    def tensor(self, tensor: torch.Tensor, source: Source | None) -> TensorProxy:
        place = self._tree.places.get(id(tensor))
        if place is None:
            return self._recorder.proxy(TensorInfo(self._recorder, None, Certainty.TENSOR))
        self._state.usage.attributes[place.path] = None
        self._guard_shape(tensor, source)
        if source != place.source:
            self._reads.require("{0} is {1}", source, place.source)
        info = TensorInfo(self._recorder, place.path, Certainty.TENSOR, place.holder)
        with self._state.paused():
            if self._state.config.is_exact:
                info = info._replace(dtype=tensor.dtype, device=tensor.device)
                self._reads.equal(tensor.dtype, place.source.attribute("dtype"))
                self._reads.equal(tensor.device, place.source.attribute("device"))
            real = real_tensor(tensor) if may_hold_sizes(tensor) else None
            if real is None or real.is_meta or self._is_data(real):
                return self._recorder.proxy(info)
        on_use = functools.partial(self._guard_values, real, place)
        return self._recorder.integers.stored(real, info, on_use)

    def _is_data(self, tensor: torch.Tensor) -> bool:
        """Whether the code uses it, or a tensor with the same memory, as more than numbers."""
        paths = self._state.config.as_data - {MADE_IN_CODE}
        data = filter(torch.is_tensor, (real_tensor(fetch(self._tree.root, p)) for p in paths))
        return any(_memory_of(other) == _memory_of(tensor) for other in data)

    def _guard_values(self, tensor: torch.Tensor, place: Member) -> None:
        self._side_effects.note_read(place.holder, place.path)
        self._side_effects.note_read(tensor, place.path)
        self._state.usage.reads_integers = True
        holder, name = place.holder, place.path.rpartition(".")[2]
        is_stored = name not in vars(holder).keys() | holder._non_persistent_buffers_set
        self._state.usage.reads_state_dict |= is_stored
        with self._state.paused():
            dtype, values = self._reads.name(tensor.dtype), tuple(tensor.flatten().tolist())
        test = f"has_values({{0}}, {dtype}, {values}, {is_stored}, in_call)"
        self._reads.require(test, place.source)

    def _guard_default_dtype(self) -> None:
        """Dividing integer tensors gives floats of that dtype."""
        source = self._reads.constant(torch.get_default_dtype).then("{}()")
        self._reads.equal(torch.get_default_dtype(), source)

    def _guard_shape(self, tensor: torch.Tensor, source: Source | None) -> None:
        with self._state.paused():
            self._reads.require(f"shape_of({{0}}) == {tuple(tensor.shape)}", source)

    def attribute(self, module: nn.Module, source: Source, name: str) -> Any:
        """One of the attributes that `nn.Module` adds; NotImplemented for any other."""
        place = self._tree.places.get(id(module))
        if place and name == "training":
            self._builder.wrap(module, place.source)
            mode = f"{place.path}.training".lstrip(".")
            answer = self._state.usage.modes[mode] = self._state.modes.get(mode, module.training)
            self._reads.require(f"not in_call or {{0}}.training == {answer}", place.source)
            return answer
        if place and name in parametrizations_of(module):
            return self._parametrized(module, place, name)
        if place and name in vars(module):
            self._state.usage.attributes[f"{place.path}.{name}".lstrip(".")] = None
        if name in vars(module) or hasattr(type(module), name):
            return NotImplemented
        for store in STORES:
            members = vars(module).get(store)
            if type(members) is dict and name in members:
                self._side_effects.note_read(module, name)
                return self._builder.wrap(members[name], source.member(store, name))
        return NotImplemented

    def _parametrized(self, module: nn.Module, place: Member, name: str) -> TensorProxy:
        self._builder.wrap(module, place.source)
        chain = self._guard_parametrization(module, place.source, name)
        path = f"{place.path}.{name}".lstrip(".")
        # weight_norm gives the same tensor at each read. spectral_norm does not, nor may a user's.
        is_pure = all(is_library(type(part)) for part in chain) and not list(chain.buffers())
        if is_pure and not self._recorder.open_switches:
            return self._recorder.proxy(TensorInfo(self._recorder, path, Certainty.TENSOR, module))
        return self._recorder.computed_attribute(path)

    def _guard_parametrization(self, module: nn.Module, source: Source, name: str) -> Any:
        chain = parametrizations_of(module)[name]
        chain_source = source.member("_modules", "parametrizations").member("_modules", name)
        self._reads.require(f"len({{0}}) == {len(chain)}", chain_source)
        for original, tensor in chain._parameters.items():
            self._guard_shape(tensor, chain_source.member("_parameters", original))
        return chain

    def call(
        self, proxy: Any, target: ProxyTarget, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        module, place = target.real, self._tree.places.get(id(target.real))
        if target.source is None:  # the proved code has just made it
            return proxy.forward(*args, **kwargs)
        if place is None or module is self._tree.root:
            # A graph could not name it, so its code is run here.
            if hooks_of(module) or type(module).__call__ is not nn.Module.__call__:
                self._state.refuse(refusals.HOOKED_OUTSIDE_MODULE)
            self._reads.require("not is_observed({0})", target.source)
            self._guard_call(module, target.source)
            return proxy.forward(*args, **kwargs)

        self._builder.wrap(module, place.source)
        self._guard_call(module, place.source)
        # The child may have been read before an earlier call.
        self._side_effects.note_read(place.holder, place.path)
        if place.path in self._state.config.inlined:
            return self._inline(proxy, module, place, args, kwargs)
        why = functools.partial(refusals.shares_container, path=place.path)
        self._builder.refuse_shared([*args, *kwargs.values()], why)
        if not is_known_layer(module):
            if is_observed(module):  # without its hook it may take a pad in
                self._reads.require("is_observed({0})", place.source)
            return self._call_unseen(module, place.path, args, kwargs)
        self._guard_known(module, place.source)
        if hooks_of(module):
            self._side_effects.note_hooked_call(module)
        planner = planner_of(module)
        if runs_as(module, Pad) and planner is not None and planner.guard is None:
            with self._state.usage.inside_pad_module():
                return self._run_pad_layer(module, place, *args, *kwargs.values())
        if pad_module_mode(module):
            with self._state.usage.inside_pad_module():
                return proxy.forward(*args, **kwargs)
        # An Identity returns whatever it is given.
        certainty = None if runs_as(module, nn.Identity) else Certainty.TENSOR
        if certainty is None and len(args) == 1 and not isinstance(args[0], TensorProxy):
            return args[0]
        if vars(module).get("return_indices"):
            certainty = Certainty.SOMETHING
        return self._recorder.call("call_module", place.path, args, kwargs, certainty)

    def _guard_call(self, module: nn.Module, source: Source) -> None:
        """Require torch's own `__call__` if it has that. A subclass may have another."""
        if type(module).__call__ is nn.Module.__call__:
            self._reads.require("type({0}).__call__ is torch.nn.Module.__call__", source)

    def _inline(
        self,
        proxy: Any,
        module: nn.Module,
        place: Member,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        """Run a child's code here. Where its call must stay, the run still shows what it does."""
        if wrapper_of(module):  # it would run on stand-ins, and may move or cast real weights
            self._state.give_up(refusals.cannot_inline(place.path))
        is_converted = CONVERSION in vars(module)
        has_own_call = type(module).__call__ is not nn.Module.__call__
        if (
            is_converted
            or has_own_call
            or is_intercepted(module)
            or isinstance(module, fx.GraphModule)
        ):
            self._state.refuse(refusals.cannot_inline(place.path))
        self._reads.require("not is_intercepted({0})", place.source)
        with self._state.usage.inside_child(place.path):
            return proxy.forward(*args, **kwargs)

    def _call_unseen(
        self, module: nn.Module, path: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> TensorProxy:
        result = self._recorder.call("call_module", path, args, kwargs, Certainty.ANYTHING)
        self._side_effects.note_unseen_call(module, path)
        return result

    def _guard_known(self, module: nn.Module, source: Source) -> None:
        """That the child is still the layer of torch's that it is now, with no hook."""
        if (source, self._reads.is_late) in self._guarded:
            return
        self._guarded.add((source, self._reads.is_late))
        self._reads.require("not is_observed({0})", source)
        for name in CALL_PATH[1:]:
            if hasattr(type(module), name):
                self._reads.not_replaced(name, source)
                method = self._reads.name(getattr(type(module), name))
                self._reads.require(f"{{0}} is {method}", source.then("type({})").attribute(name))
        # The graph pass looks into none of our own layers.
        settings = ["return_indices"] if is_layer(module) else list(_SETTINGS)
        if vars(module).get("padding_mode", "zeros") != "zeros":
            settings.append("_reversed_padding_repeated_twice")
        for name in settings:
            if name in vars(module):
                self._reads.equal(vars(module)[name], source.attribute(name))
        weight = module._parameters.get("weight")
        if weight is not None and isinstance(module, nn.modules.conv._ConvNd):
            self._guard_shape(weight, source.member("_parameters", "weight"))

    def _run_pad_layer(self, layer: nn.Module, place: Member, x: Any) -> object:
        planner = planner_of(layer)
        assert planner is not None
        self._reads.equal(planner.portable, place.source.attribute("_flat_plan"))
        table = planner.op.table
        self._state.usage.pad_layers.add(place.path)
        amounts = spell_pads(table.axes, functools.partial(measure, x))
        return F.pad(x, amounts, table.mode, table.fill)


def _memory_of(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr()
