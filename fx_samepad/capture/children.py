"""What captured code does with the module's tree: the children that it calls, the tensors it uses.

A pad module is run, so that its pad is seen, and so is a child that the outlook enters. A call of
any other child is recorded. Of torch's own layers the proof knows what they return; any other child
is unseen code, which may return anything and may change whatever it can reach.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import parametrize

from ..core.spell import spell_pads
from ..graph.dialects import MODULE_SETTINGS, fetch
from ..graph.leaves import (
    CALL_PATH,
    family,
    is_layer,
    layout_of,
    pad_module_mode,
    plain_class,
    runs_as,
)
from ..nn.helpers import Pad
from ..nn.hooks import hooks_of, is_intercepted, is_observed
from ..nn.layout import measure
from . import bytecode
from .assumptions import SELF, Source, attribute_of, is_not_replaced
from .integers import may_hold_sizes
from .library import is_library
from .loans import Loan
from .outlook import MADE_IN_CODE
from .references import names_assigned, walk, within_reach
from .tokens import Certainty, Meaning, Token

if TYPE_CHECKING:
    from .lender import Lender

# On a class with a generated `forward`: the user's class, which it stands for.
USER_CLASS = "_samepad_user_class"
# On one that only runs the user's `forward` with its pads deferred.
ONLY_DEFERS = "_samepad_only_defers"

_STORES = ("_parameters", "_buffers", "_modules")
# The layers that return one tensor and change nothing but their own tensors.
_KNOWN_FAMILIES = frozenset(
    "activation batchnorm channelshuffle conv dropout flatten instancenorm linear normalization "
    "padding pixelshuffle pooling upsampling".split()
)
# What the graph pass reads of such a layer.
_SETTINGS = (*MODULE_SETTINGS, "inplace")


class Place(NamedTuple):
    path: str
    source: Source
    holder: nn.Module


class Tree:
    """Where each module and tensor under a root is. Generated code names them by these paths."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.places = {id(root): Place("", SELF, root)}
        self.within_reach = functools.cache(within_reach)
        self.names_assigned = functools.cache(names_assigned)
        for module in root.modules():
            path, source, _ = self.places[id(module)]
            prefix = f"{path}." if path else ""
            members = [
                (name, value, source.member(store, name))
                for store in _STORES
                for name, value in getattr(module, store).items()
            ]
            for name, value in vars(module).items():
                if issubclass(type(value), torch.Tensor):
                    members.append((name, value, source.attribute(name)))
            for name, value, its_source in members:
                self.places.setdefault(id(value), Place(prefix + name, its_source, module))


def expression_for(path: str) -> str:
    """How source code gets from `self` to a submodule or attribute."""
    return functools.reduce(attribute_of, filter(None, path.split(".")), "self")


def user_class(module: nn.Module) -> type[nn.Module]:
    return vars(plain_class(module)).get(USER_CLASS, plain_class(module))


class Children:
    def __init__(self, lender: Lender, tree: Tree) -> None:
        self._lender, self._tree, self._recorder = lender, tree, lender.recorder
        self._exposed: dict[str, set[int]] = {}  # what each unseen call could have changed
        self._containers: list[object] = []
        self._late_reads: set[tuple[int, str]] = set()  # holders and names, after an unseen call
        self._refreshed: set[int] = set()  # the layers whose hooks have replaced their weights
        self._recorder.on_attribute_use = self._note_use
        self._recorder.integers.on_floats = self._assume_default_dtype

    @property
    def ran_unseen_code(self) -> bool:
        return bool(self._exposed)

    def note_read(self, holder: object, name: str) -> None:
        """The assumptions are checked on entry, and falling back later would run a child twice."""
        if self.ran_unseen_code:
            self._late_reads.add((id(holder), name))
        for path, reached in self._exposed.items():
            if id(holder) in reached:
                self._recorder.refuse(
                    f"it reads {name} after calling {path}, which could change it"
                )

    def _note_use(self, tensor: Meaning) -> None:
        """Generated code fetches a tensor where it is used, which may be long after it was read."""
        self.note_read(tensor.holder, str(tensor.node))
        if id(tensor.holder) in self._refreshed:
            self._recorder.refuse(f"it uses {tensor.node} after a call that replaces it")

    def note_container(self, container: object) -> None:
        """The captured code has a copy, and may read that at any later time."""
        self._containers.append(container)
        self.note_read(container, f"a {type(container).__name__}")

    def assume_class(self, value: object, source: Source | None) -> None:
        name = self._lender.constants.name
        if issubclass(type(value), nn.Module) and user_class(value) is not type(value):  # type: ignore[arg-type]
            # Such a class is made anew for each copy of the module.
            self._lender.assume(f"isinstance({{0}}, {name(user_class(value))})", source)  # type: ignore[arg-type]
        else:
            self._lender.assume(f"type({{0}}) is {name(type(value))}", source)

    def tensor(self, tensor: torch.Tensor, source: Source | None) -> Token:
        place = self._tree.places.get(id(tensor))
        if place is None:
            return self._recorder.token(Meaning(self._recorder, None, Certainty.TENSOR))
        self._assume_shape(tensor, source)
        if source != place.source:
            self._lender.assume("{0} is {1}", source, place.source)
        meaning = Meaning(self._recorder, place.path, Certainty.TENSOR, place.holder)
        with self._recorder.paused():
            holds_sizes = may_hold_sizes(tensor) and not self._is_data(tensor)
        if holds_sizes:
            on_use = functools.partial(self._assume_values, tensor, place)
            return self._recorder.integers.stored(tensor, meaning, on_use)
        return self._recorder.token(meaning)

    def _is_data(self, tensor: torch.Tensor) -> bool:
        """Whether the code uses it, or a tensor with the same memory, as more than numbers."""
        paths = self._recorder.outlook.as_data - {MADE_IN_CODE}
        memory = {fetch(self._tree.root, path).untyped_storage().data_ptr() for path in paths}
        return tensor.untyped_storage().data_ptr() in memory

    def _assume_values(self, tensor: torch.Tensor, place: Place) -> None:
        self.note_read(place.holder, place.path)
        self.note_read(tensor, place.path)
        self._recorder.sightings.reads_integers = True
        holder, name = place.holder, place.path.rpartition(".")[2]
        is_stored = name not in vars(holder).keys() | holder._non_persistent_buffers_set
        self._recorder.sightings.reads_state_dict |= is_stored
        if self._lender.is_first_time(("values", place.source, self.ran_unseen_code)):
            with self._recorder.paused():
                dtype, values = tensor.dtype, tuple(tensor.flatten().tolist())
            test = f"has_values({{0}}, {self._lender.constants.name(dtype)}, {values}, {is_stored})"
            self._lender.assume(test, place.source)

    def _assume_default_dtype(self) -> None:
        """Dividing integer tensors gives floats of that dtype."""
        source = self._lender.constant(torch.get_default_dtype).then("{}()")
        self._lender.assume_equal(torch.get_default_dtype(), source)

    def _assume_shape(self, tensor: torch.Tensor, source: Source | None) -> None:
        with self._recorder.paused():
            self._lender.assume(f"shape_of({{0}}) == {tuple(tensor.shape)}", source)

    def attribute(self, module: nn.Module, source: Source, name: str) -> Any:
        """One of the attributes that `nn.Module` adds; NotImplemented for any other."""
        place = self._tree.places.get(id(module))
        if place and name == "training":
            self._lender.lend(module, place.source)
            return self._recorder.questions.mode(f"{expression_for(place.path)}.training")
        if place and parametrize.is_parametrized(module, name):
            return self._parametrized(module, place, name)
        if name in vars(module) or hasattr(type(module), name):
            return NotImplemented
        for store in _STORES:
            members = vars(module).get(store)
            if type(members) is dict and name in members:
                self.note_read(module, name)
                return self._lender.lend(members[name], source.member(store, name))
        return NotImplemented

    def _parametrized(self, module: nn.Module, place: Place, name: str) -> Token:
        self._lender.lend(module, place.source)
        chain = self._assume_parametrization(module, place.source, name)
        path = f"{place.path}.{name}".lstrip(".")
        # weight_norm gives the same tensor at each read. spectral_norm does not, nor may a user's.
        if all(is_library(type(part)) for part in chain) and next(chain.buffers(), None) is None:
            return self._recorder.token(Meaning(self._recorder, path, Certainty.TENSOR, module))
        return self._recorder.computed_attribute(path)

    def _assume_parametrization(self, module: nn.Module, source: Source, name: str) -> Any:
        chain = vars(module)["_modules"]["parametrizations"][name]
        chain_source = source.member("_modules", "parametrizations").member("_modules", name)
        self._lender.assume(f"len({{0}}) == {len(chain)}", chain_source)
        for original, tensor in chain._parameters.items():
            self._assume_shape(tensor, chain_source.member("_parameters", original))
        return chain

    def call(
        self, proxy: Any, loan: Loan, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        module, place = loan.real, self._tree.places.get(id(loan.real))
        if loan.source is None:  # the captured code has just made it
            return proxy.forward(*args, **kwargs)
        if place is None or module is self._tree.root:
            # Generated code could not name it, so its code is run here.
            if hooks_of(module) or type(module).__call__ is not nn.Module.__call__:
                self._recorder.refuse("it calls a hooked module that is not one of its children")
            self._lender.assume("not is_observed({0})", loan.source)
            return proxy.forward(*args, **kwargs)

        self._lender.lend(module, place.source)
        self.note_read(place.holder, place.path)  # it may have been read before an earlier call
        if place.path in self._recorder.outlook.entered:
            return self._enter(proxy, module, place, args, kwargs)
        self._refuse_shared_containers(place.path, [*args, *kwargs.values()])
        if not _is_known(module):
            return self._call_unseen(module, place.path, args, kwargs)
        self._assume_known(module, place.source)
        if hooks_of(module):
            self._refreshed.add(id(module))
        layout = layout_of(module)
        if runs_as(module, Pad) and layout is not None and layout.guard is None:
            with self._recorder.sightings.inside_pad_module():
                return self._run_pad_layer(module, place, *args, *kwargs.values())
        if pad_module_mode(module):
            with self._recorder.sightings.inside_pad_module():
                return proxy.forward(*args, **kwargs)
        # An Identity returns whatever it is given.
        certainty = None if runs_as(module, nn.Identity) else Certainty.TENSOR
        if vars(module).get("return_indices"):
            certainty = Certainty.SOMETHING
        return self._recorder.call("call_module", place.path, args, kwargs, certainty)

    def _enter(
        self,
        proxy: Any,
        module: nn.Module,
        place: Place,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        """Run a child's code here. Where its call must stay, the run still shows what it does."""
        is_converted = user_class(module) is not plain_class(module)
        only_defers = ONLY_DEFERS in vars(plain_class(module))
        has_own_call = type(module).__call__ is not nn.Module.__call__
        if (
            (is_converted and not only_defers)
            or has_own_call
            or is_intercepted(module)
            or isinstance(module, fx.GraphModule)
        ):
            self._recorder.refuse(f"its child {place.path} has to be called as it is")
        self._lender.assume("not is_intercepted({0})", place.source)
        with self._recorder.sightings.inside_child(place.path):
            if is_converted:
                lender, kind = self._lender, user_class(module)
                lender.assume(f"type({{0}}) is {lender.constants.name(type(module))}", place.source)
                lender.assume(is_not_replaced("forward"), place.source)
                return lender.field(kind, lender.constant(kind), "forward")(proxy, *args, **kwargs)
            return proxy.forward(*args, **kwargs)

    def _refuse_shared_containers(self, path: str, operands: list[object]) -> None:
        """Generated code builds a list or dict anew for each call, so it shares no changes."""
        reached = walk(operands, through=(list, tuple, dict))
        passed = {id(value): value for value, _ in reached if type(value) in (list, dict)}
        if not passed:
            return
        live = [value for variables in bytecode.live_variables() for value in variables.values()]
        machinery = (Loan, type(self._lender), type(self._recorder))
        kept = [*self._lender.stand_ins(), *(value for value, _ in walk(live, ends=machinery))]
        for value in kept:
            if id(value) in passed:
                kind = type(value).__name__
                self._recorder.refuse(f"it keeps a {kind} that it passes to its child {path}")

    def _call_unseen(
        self, module: nn.Module, path: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Token:
        result = self._recorder.call("call_module", path, args, kwargs, Certainty.ANYTHING)
        self._exposed[path] = self._tree.within_reach(module)
        for container in self._containers:
            if id(container) in self._exposed[path]:
                kind = type(container).__name__
                self._recorder.refuse(f"it uses a {kind} that its child {path} could change")
        # Those are checked again when the call ends, which is too late if this child sets them.
        for holder, name in self._late_reads:
            if holder in self._exposed[path] and name in self._tree.names_assigned(module):
                self._recorder.refuse(f"it reads {name} between two calls, and {path} changes it")
        return result

    def _assume_known(self, module: nn.Module, source: Source) -> None:
        """That the child is still the layer of torch's that it is now, with no hook."""
        lender = self._lender
        if not lender.is_first_time((source, self.ran_unseen_code)):
            return
        lender.assume("not is_observed({0})", source)
        for name in CALL_PATH[1:]:
            if hasattr(type(module), name):
                lender.assume(is_not_replaced(name), source)
                method = lender.constants.name(getattr(type(module), name))
                lender.assume(f"{{0}} is {method}", source.then("type({})").attribute(name))
        # The graph pass looks into none of our own layers.
        settings = ["return_indices"] if is_layer(module) else list(_SETTINGS)
        if vars(module).get("padding_mode", "zeros") != "zeros":
            settings.append("_reversed_padding_repeated_twice")
        for name in settings:
            if name in vars(module):
                lender.assume_equal(vars(module)[name], source.attribute(name))
        weight = module._parameters.get("weight")
        if weight is not None and isinstance(module, nn.modules.conv._ConvNd):
            self._assume_shape(weight, source.member("_parameters", "weight"))

    def _run_pad_layer(self, layer: nn.Module, place: Place, x: Any) -> object:
        layout = layout_of(layer)
        assert layout is not None
        self._lender.assume_equal(layout.portable, place.source.attribute("_route"))
        table = layout.task.table
        self._recorder.sightings.pad_layers.add(place.path)
        amounts = spell_pads(table.axes, functools.partial(measure, x))
        return F.pad(x, amounts, table.mode, table.fill)


def _is_known(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention) or is_observed(module):
        return False
    return family(module) in _KNOWN_FAMILIES
