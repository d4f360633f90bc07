"""Each runtime's own converter, applied to an exported program."""

import functools
import operator
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.export import ExportedProgram

os.environ.setdefault("CI", "true")  # OpenVINO then sends no usage statistics


class Converted(NamedTuple):
    """`ops` counts by lower-case name. For ExecuTorch it has only what was not delegated."""

    ops: Counter[str]
    run: Callable[[torch.Tensor], torch.Tensor] | None  # Core ML runs only on macOS
    delegates: int = 0

    @property
    def pads(self) -> int:
        return sum(count for name, count in self.ops.items() if "pad" in name)


def lowered_to_xnnpack(program: ExportedProgram):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])


def outside_delegates(edge) -> tuple[Counter[str], int]:
    """The ops that a lowered program runs itself, and the number of its delegates."""
    ops: Counter[str] = Counter()
    for node in edge.exported_program().graph.nodes:
        is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat)
        if node.op == "call_function" and node.target is not operator.getitem and not is_size:
            ops[node.target.__name__] += 1
    delegates = ops.pop("executorch_call_delegate", 0)
    return ops, delegates


def executorch(program: ExportedProgram) -> Converted:
    from executorch.runtime import Runtime

    edge = lowered_to_xnnpack(program)
    ops, delegates = outside_delegates(edge)
    serialized = functools.cache(lambda: edge.to_executorch().buffer)  # it changes `edge`

    def run(x: torch.Tensor) -> torch.Tensor:
        loaded = Runtime.get().load_program(serialized())
        return loaded.load_method("forward").execute([x])[0].clone()

    return Converted(ops, run, delegates)


def coreml_program(program: ExportedProgram):
    import coremltools

    if program.dialect == "TRAINING":
        program = program.run_decompositions({})
    return coremltools.convert(program, convert_to="milinternal")


def coreml(program: ExportedProgram) -> Converted:
    mil = coreml_program(program)
    return Converted(Counter(op.op_type for op in mil.functions["main"].operations), None)


def openvino(program: ExportedProgram) -> Converted:
    import openvino

    return in_openvino(openvino.convert_model(program))


def in_openvino(model) -> Converted:
    """Its ops are those that the CPU plugin runs, after its own fusions."""
    import openvino

    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    nodes = compiled.get_runtime_model().get_ops()
    ops = Counter(node.get_rt_info()["layerType"].astype(str).lower() for node in nodes)
    return Converted(ops, lambda x: torch.from_numpy(compiled(x.numpy())[0]))


def litert(program: ExportedProgram) -> Converted:
    import litert_torch
    from ai_edge_litert.interpreter import Interpreter

    # It takes only a module, which it exports again.
    (x,), _ = program.example_inputs
    (given,) = [n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs]
    sizes = enumerate(given.meta["val"].shape)
    axes = {axis: torch.export.Dim.AUTO for axis, size in sizes if not isinstance(size, int)}
    edge = litert_torch.convert(program.module(), (x,), dynamic_shapes=(axes,) if axes else None)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        edge.export(str(path))
        details = Interpreter(model_content=path.read_bytes())._get_ops_details()
    ops = Counter(op["op_name"].lower() for op in details)
    return Converted(ops, lambda x: torch.from_numpy(edge(x)))


CONVERTERS = {converter.__name__: converter for converter in (executorch, coreml, openvino, litert)}
