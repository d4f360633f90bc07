"""What the runs of a proof have seen of padding, whether or not the proof succeeds.

A refusal is worth a warning only if a pad reaches a convolution or a pool. Most modules that call
`F.pad` pad a mask, a window of attention or a list of images.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import CodeType

from torch import fx, nn
from torch.nn.modules.conv import _ConvTransposeNd

from ...core.decision import Decision
from ...core.expr import is_symbolic
from ...core.kinds import OpType
from ...core.plan import Outcome
from ...core.refusal import Location, Refusal
from ...graph.finding.cats import CAT, cat_operands, reader_of
from ...graph.nodes.dialects import Call, fetch, op_name, read_call, read_pad
from ...graph.nodes.leaves import WINDOW_MODULES, family, layer_base
from ...graph.sizes.shapes import ELEMENTWISE, Shapes, shape_read

LOCATION = "samepad_location"  # in a node's `meta`: the user's line that made it

_CROPS = ("getitem", "narrow", "pad")


# The paths of the descendants that return a pad and stay as they are, each with whether it may skip
# that pad. Only a caller can fold it, since only a caller shows that nothing writes to the result.
PadReturners = tuple[tuple[str, bool], ...]


class PadUsage:
    """All runs of one attempt add to it. Children and ops are named by their paths."""

    def __init__(self, module: nn.Module, pad_returners: PadReturners) -> None:
        # Where the pads go.
        self.feeds_window = False  # a pad, or padding that is no constant, reaches an op
        self.returns_pad = False
        self.passes_pad_on = False  # to a child
        self.pad_location: Location | None = None  # of the first that reaches an op, or the first
        self.feeding_pad_returners: set[str] = set()  # children whose returned pad reaches an op

        # How they are spelled.
        self.calls_pad = False  # in its own code, and not through a pad module
        self.computes_pads = False  # from sizes, likewise
        self.pad_layers: set[str] = set()  # those that were run, and not called
        self.joined: dict[str, OpType] = {}  # the ops that read a `cat`
        self.chomped: dict[str, OpType] = {}  # the padded convolutions whose output is cut
        self.crops = False  # the output of a transposed convolution

        # What the code reads besides sizes.
        self.reads_integers = False  # the values of integer tensors
        self.reads_state_dict = False  # those of one that a checkpoint can replace
        self.fills_cache = False  # a `cached_property`, which only the user's code stores
        self.reads_own_class = False
        self.has_number_argument = False
        self.has_object_argument = False  # one of which the proof knows nothing
        self.has_container_argument = False
        self.has_several_tensor_arguments = False
        self.attributes: dict[str, None] = {}  # the paths of the modules' tensors and own values
        self.modes: dict[str, bool] = {}  # with the answers that it got
        self.code: set[CodeType] = set()  # the user's functions that ran
        self.singletons: dict[int, object] = {}  # what it may compare with `is`, by their ids
        self.missed_code = False  # a run ended early, or skipped code

        # What another `CaptureConfig` could do better.
        self.as_data: set[str] = set()  # the integer tensors that turned out to be no sizes
        self.asks_about_tensors = False  # for a rank, a dtype or a device that was left open
        self.compares_sizes = False  # one with another, which no region settles
        self.slices_by_size = False
        self.unseen: set[str] = set()  # the children whose code was not seen
        self.worth_inlining: set[str] = set()  # those that got a pad, or whose result was cut

        # What inlining has shown.
        self.fed_children: set[str] = set()  # the children in which a pad from outside met an op
        self.chomps_in_a_child = False
        self.inlines_pad_returner = False

        self._in_pad_module = False  # at this moment
        self._module, self._pad_returners = module, dict(pad_returners)
        self._inlined: list[str] = []  # at this moment, the outermost first
        self._padded_by: dict[fx.Node, fx.Node] = {}
        self._whole_pads: set[fx.Node] = set()  # pads, and what has kept their layout
        self._own_pads: set[fx.Node] = set()  # made outside the inlined children, or from such
        self._upsampled_by: dict[fx.Node, fx.Node] = {}
        self._padded_convs: dict[fx.Node, Call] = {}

    @contextlib.contextmanager
    def inside_child(self, path: str) -> Iterator[None]:
        self._inlined.append(path)
        self.inlines_pad_returner |= path in self._pad_returners
        try:
            yield
        finally:
            self._inlined.pop()

    @contextlib.contextmanager
    def inside_pad_module(self) -> Iterator[None]:
        self._in_pad_module = True
        try:
            yield
        finally:
            self._in_pad_module = False

    def close(self) -> None:
        """Let go of the modules. A proof lives on in a cache, which must keep no weights alive."""
        del self._module, self._pad_returners, self._padded_convs

    @property
    def has_padding(self) -> bool:
        return self.feeds_window or self.returns_pad or self.passes_pad_on or self.crops

    def decisions_without_proof(self, why: Refusal) -> list[Decision]:
        """On the cats and chomps that were seen. They trace and export as they are written."""
        of_cat = f"only a graph can make a pad of it: {why}"
        of_chomp = f"only a graph shows how much: {why}"
        cats = [
            Decision(path, op, CAT, Outcome.CONSTANT_PAD, of_cat)
            for path, op in self.joined.items()
        ]
        chomps = [
            Decision(path, op, "output crop", Outcome.CROP, of_chomp)
            for path, op in self.chomped.items()
        ]
        return cats + chomps

    def see(self, node: fx.Node, shapes: Shapes) -> None:
        operands = [operand for operand in node.all_input_nodes if operand.op != "get_attr"]
        child = fetch(self._module, node.target) if node.op == "call_module" else None
        call, pad = read_call(self._module, node), read_pad(self._module, node)
        origin = self._padded_by.get(operands[0]) if operands else None
        self._see_crop(node, operands, call, child)
        self._see_cat_or_chomp(node, operands, call, child)
        if child is not None:
            self._see_child(str(node.target), child, operands)

        if call or (child is not None and layer_base(child)):
            self._see_window(call, origin)
            if origin in self._own_pads:
                self.fed_children.update(self._inlined[:1])
        elif (pad and pad.amounts) or (child is not None and node.target in self._pad_returners):
            self._padded_by[node] = node
            self.pad_location = self.pad_location or node.meta.get(LOCATION)
            self._whole_pads.add(node)
            if origin in self._own_pads or not self._inlined:
                self._own_pads.add(node)
            if pad and not self._in_pad_module:
                self.calls_pad = True
                self.computes_pads |= _is_computed(pad.amounts)
        elif node.op == "output":
            self.returns_pad |= any(self._padded_by.get(part) is part for part in operands)
        elif origin is not None and self._only_reworks_pad(node, operands, shapes):
            self._padded_by[node] = origin
            keeps_layout = pad or op_name(node) in _CROPS or shapes.same_shape_as(node)
            if keeps_layout and operands[0] in self._whole_pads:
                self._whole_pads.add(node)

    def _only_reworks_pad(self, node: fx.Node, operands: list[fx.Node], shapes: Shapes) -> bool:
        """Also `p.type_as(x)`, and an activation that is written out, such as `p * p.sigmoid()`."""
        if _only_reworks(node, operands) or shapes.same_shape_as(node) is operands[0]:
            return True
        return op_name(node) in ELEMENTWISE and all(part in self._padded_by for part in operands)

    def _see_child(self, path: str, child: nn.Module, operands: list[fx.Node]) -> None:
        gets_pad = not self._whole_pads.isdisjoint(operands)
        self.passes_pad_on |= gets_pad
        if family(child) in (None, "container"):
            self.unseen.add(path)
            gets_its_cells = any(operand in self._padded_by for operand in operands)
            has_op = _holds(child, tuple(WINDOW_MODULES))
            # One with no children of its own may call a function.
            if (
                (gets_its_cells and has_op)
                or (gets_pad and not child._modules)
                or self._pad_returners.get(path)
            ):
                self.worth_inlining.add(path)

    def _see_crop(
        self, node: fx.Node, operands: list[fx.Node], call: Call | None, child: nn.Module | None
    ) -> None:
        is_crop = op_name(node) in _CROPS
        if is_crop and not shape_read(node):
            ends: list[object] = []
            fx.node.map_aggregate(node.args[1:], ends.append)
            self.slices_by_size |= op_name(node) != "pad" and any(map(is_symbolic, ends))
        is_transposed = call is not None and call.kind.is_transposed
        if is_transposed or (child is not None and _holds(child, (_ConvTransposeNd,))):
            self._upsampled_by[node] = node
        elif operands and operands[0] in self._upsampled_by and _only_reworks(node, operands):
            maker = self._upsampled_by[operands[0]]
            if is_crop:
                self.crops = True
                self.worth_inlining |= self.unseen & {str(maker.target)}
            elif not call:
                self._upsampled_by[node] = maker

    def _see_cat_or_chomp(
        self, node: fx.Node, operands: list[fx.Node], call: Call | None, child: nn.Module | None
    ) -> None:
        if not operands:
            return
        joined = cat_operands(operands[0])
        reader = reader_of(self._module, operands[0]) if joined else None
        if joined and reader and (joined[1] > 1 or -reader.rank <= joined[1] < 0):
            self.joined[_path_of(reader.node)] = reader.type
        if call and call.kind.is_plain_conv and call.per_axis("padding") != (0,) * call.rank:
            self._padded_convs[node] = call
        elif conv := self._padded_convs.get(operands[0]):
            if _cuts_last_axes(node, conv.rank):
                self.chomped[_path_of(conv.node)] = conv.type
                self.chomps_in_a_child |= bool(self._inlined)
            elif child is not None and not child._modules and family(child) is None:
                self.worth_inlining.add(str(node.target))

    def _see_window(self, call: Call | None, origin: fx.Node | None) -> None:
        if origin is not None and origin.op == "call_module":
            self.feeding_pad_returners.add(str(origin.target))
        elif origin is not None and not self.feeds_window:
            self.feeds_window = True
            self.pad_location = origin.meta.get(LOCATION)
        if call and call.module is None:
            padding = call.arguments["padding"]
            computed = any(map(is_symbolic, call.per_axis("padding") or ()))
            self.feeds_window |= computed or isinstance(padding, str)


def _path_of(op: fx.Node) -> str:
    return str(op.target) if op.op == "call_module" else ""


def _cuts_last_axes(node: fx.Node, rank: int) -> bool:
    index = node.args[1] if op_name(node) == "getitem" else None
    if not isinstance(index, tuple):
        return op_name(node) == "narrow" and node.args[1:2] not in ((0,), (1,))
    spatial = index[-rank:] if any(part is Ellipsis for part in index) else index[2:]
    slices = [part for part in spatial if isinstance(part, slice) and part.step is None]
    return any(part.start is not None or part.stop is not None for part in slices)


def _holds(child: nn.Module, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(part, kinds) for part in child.modules())


def _is_computed(amounts: object) -> bool:
    return not isinstance(amounts, tuple | list) or any(map(is_symbolic, amounts))


def _only_reworks(node: fx.Node, operands: list[fx.Node]) -> bool:
    """Whether the node is an activation, a cast or a slice, whose result may still have the pad."""
    tensors = [operand for operand in operands if operand.target is not getattr]
    is_slice = op_name(node) in _CROPS  # its ends may be tensors too
    return (len(tensors) == 1 or is_slice) and node.target is not getattr
