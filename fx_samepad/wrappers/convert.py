"""Converting a twin's modules in place, children first, with no trace of the whole model."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any

from torch import fx, nn

from ..copies import is_compiled, plain_class
from ..core.geometry import table_for, windows_of
from ..core.plan import task_for
from ..core.sizes import Unprovable
from ..graph.dialects import module_arguments, window_module
from ..nn.helpers import Convolve, Pad
from ..nn.layout import Layout
from ..nn.plain import adopt, become_torch, configure, layer_base, native_plan
from ..report import REFUSED, Row
from .configuration import configuration
from .job import Changes, Job
from .merge import Proof, merge
from .outcomes import apply_proof
from .ownership import Family
from .probe import probe
from .reach import Reach, is_library, is_pad
from .rebuild import is_rebuilt

# What torch's own `forward` reads, in a subclass that calls it.
_SETTINGS = {"kernel_size", "stride", "dilation", "padding", "padding_mode", "groups", "ceil_mode"}


class Converter:
    def __init__(self, root: nn.Module, uneven: str, lent: Collection[nn.Module] = ()) -> None:
        self.changes = Changes()
        self._family, self._uneven = Family(root, lent), uneven
        self._proofs: dict[Hashable, Proof | Unprovable] = {}
        self._seen: set[nn.Module] = set()
        self.graphs: dict[str, fx.GraphModule] = {}

    def convert(self, module: nn.Module, path: str) -> None:
        """A GraphModule among the descendants is only noted, in `graphs`."""
        if module in self._seen or is_compiled(module):
            return
        self._seen.add(module)
        if isinstance(module, fx.GraphModule):
            self.graphs[path] = module
            return
        for name, child in list(module.named_children()):
            self.convert(child, f"{path}.{name}" if path else name)
        try:
            if type(module) in (Convolve, Pad) or layer_base(module):
                self._convert_layer(module)
            elif not (window_module(module) and self._convert_string(module)):
                self._convert_code(module, path)
        except Unprovable as why:
            kind = plain_class(module).__name__
            self.changes.rows.append(Row(path or kind, "module", kind, REFUSED, reason=str(why)))
            # A leaf would miss what its caller sets while the caller is traced.
            if not self._family.is_rewired(module, vars(module)):
                self.changes.refused.add(module)

    def _convert_layer(self, layer: Any) -> None:
        base, layout = layer_base(layer), getattr(layer, "_layout", None)
        plain = base is not None and not self._family.needs_class(layer)
        plain = plain and not self._family.padding_readers(layer)
        if isinstance(layout, Layout):
            was = repr(layer.padding) if isinstance(vars(layer).get("padding"), str) else "layer"
            self.changes.layers[layer] = was, layout.task
            planned = native_plan(layer, layout.task)
            if base and plain and planned.outer.is_empty and layout.guard is None:
                become_torch(layer, base, planned.inner)
            elif self._uneven != "pad" and type(layer) is not Pad:
                layer.use(Layout(layout.task, self._uneven, layout.guard))
                vars(layer).update({"uneven": self._uneven} if base else {})
        elif base and plain and (layout or layer._native):
            become_torch(layer, base, layer.padding)

    def _convert_string(self, conv: Any) -> bool:
        """Returns False if the module's class has to stay, and needs a new `forward`."""
        name = conv.padding
        if not isinstance(name, str):
            return True
        if name != "valid" and (name != "same" or max(conv.stride) > 1):
            raise Unprovable(f"torch itself rejects padding={name!r} here")
        if self._family.padding_readers(conv):
            return False
        windows = windows_of(module_arguments(conv)["kernel_size"], conv.stride, conv.dilation)
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        table = replace(table_for(name.replace("same", "same_fixed"), windows), mode=mode)
        task = task_for("conv", windows, table)
        planned = native_plan(conv, task)
        if not self._family.needs_class(conv) and not any(
            map(nn.parameter.is_lazy, conv.parameters())
        ):
            adopt(conv, Layout(task, self._uneven))
        elif planned.outer.is_empty:
            configure(conv, {"padding": planned.inner})
        else:
            return False
        self.changes.layers[conv] = repr(name), task
        return True

    def _convert_code(self, module: nn.Module, path: str) -> None:
        has_string = isinstance(module, nn.modules.conv._ConvNd) and isinstance(module.padding, str)
        stock = is_library(plain_class(module)) and "forward" not in vars(module)
        if is_rebuilt(module) or is_pad(module):
            return
        if stock and not (has_string or isinstance(module, nn.Sequential)):
            return
        reach = Reach(module)
        if not (reach.pads or reach.calls_windows or reach.crops_transposed or reach.sets_padding):
            return
        try:
            if self._family.is_rewired(module, reach.names | _SETTINGS):
                raise Unprovable("the forward of a module that holds it sets its attributes")
            job = Job(path, reach, self._family, self._uneven, self.changes)
            apply_proof(job, self._proof(reach))
        except Unprovable:
            childless = next(module.children(), None) is None and not module.state_dict()
            if (
                has_string
                or reach.spells_padding
                or reach.sets_padding
                or (reach.pads and (reach.has_windows or childless))
            ):
                raise

    def _proof(self, reach: Reach) -> Proof:
        key = configuration(reach.module)
        if key not in self._proofs:
            try:
                self._proofs[key] = merge(reach.module, probe(reach))
            except Unprovable as why:
                self._proofs[key] = why
            except RecursionError:
                self._proofs[key] = Unprovable("its arithmetic on sizes is nested too deeply")
        proof = self._proofs[key]
        if isinstance(proof, Unprovable):
            raise proof
        return proof
