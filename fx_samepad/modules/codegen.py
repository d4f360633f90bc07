"""The Python code of a generated `forward`. docs/architecture.md shows one."""

from __future__ import annotations

import builtins
import inspect
import math
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from ..capture.guards.constants import Constants, is_plain
from ..capture.guards.sources import expression_for
from ..capture.introspection.library import path_of
from ..capture.merge.graphs import Branch, GraphChoice
from ..capture.paths.arguments import Argument, ArgumentKind, annotation_of
from ..capture.proof import Proved
from ..capture.symbolic.tensors import unpacked
from ..core.refusal import Refused
from ..graph.nodes.dialects import SIZE_CHECK
from ..tracing.writes import IN_PLACE_METHODS
from . import refusals

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
_COMPARISONS = {"gt": ">", "lt": "<", "ge": ">=", "le": "<=", "eq": "==", "ne": "!="}
_INFIX = {getattr(operator, f"__{name}__"): sign for name, sign in (_SIGNS | _COMPARISONS).items()}
_IN_PLACE = {getattr(operator, f"__i{name}__"): name for name in _SIGNS}
_PREFIX = {operator.neg: "-", operator.pos: "+", operator.invert: "~"}
_OPTIONAL_TENSOR = ("Optional[Tensor]", "Tensor|None", "None|Tensor", "Union[Tensor,NoneType]")
# Generated code may use these names, so no parameter may hide one.
_RESERVED = frozenset({"torch", "math", "operator", *dir(builtins)} - {"input", "_"})

_TEMPLATE = """\
def forward(self, {signature}):
    if not torch.jit.is_scripting():
        if {is_eager}:
            return {original}
        return samepad_choose(self, {arguments})
{spelled}

def samepad_choose(self, {signature}):
    samepad_traced = samepad_is_traced({tensors})
    samepad_keep_every_guard()
    if samepad_all_observed() or not (samepad_holds(self, samepad_traced) and ({accepted})):
        return {original}
    if samepad_traced:
        return samepad_checked(self, samepad_spelled(self, {arguments}))
    return samepad_checked(self, samepad_folded(self, {arguments}))

def samepad_spelled(self, {signature}):
{spelled}

def samepad_folded(self, {signature}):
{folded}
"""


class Writer:
    """The objects that the code names end up in `constants`."""

    def __init__(self, proved: Sequence[Proved], class_name: str) -> None:
        self.constants = Constants()
        self._proved, self._class_name = proved, class_name
        # For each parameter, what it is in each kind of call.
        self._arguments = list(zip(*(part.call_kind for part in proved), strict=True))

    def write(self, spelled: list[fx.Graph], folded: list[fx.Graph], is_specialized: bool) -> str:
        """The graphs are those of all kinds of call, in order.

        A specialized module has to check its sizes, so its eager calls take the folded ones too.
        """
        tensors = [
            choices[0].name
            for choices in self._arguments
            if any(
                argument.kind in (ArgumentKind.TENSOR, ArgumentKind.INDEXED) for argument in choices
            )
        ]
        arguments = ", ".join(_passed(choices[0].parameter) for choices in self._arguments)
        original = f"samepad_original.forward(self, {arguments})"
        return _TEMPLATE.format(
            signature=self._signature(),
            arguments=arguments,
            accepted=" or ".join(self._accepts(part) for part in self._proved),
            original=original,
            is_eager=False if is_specialized else f"samepad_is_eager_call({', '.join(tensors)})",
            tensors=", ".join(tensors),
            spelled="\n".join(self._body(spelled, original=None)),
            folded="\n".join(self._body(folded, original)),
        )

    @property
    def is_typed(self) -> bool:
        """Whether TorchScript's types for the arguments admit the proved kinds of call alone."""
        return all(_script_type(choices) is not None for choices in self._arguments)

    @property
    def only_none(self) -> tuple[str, ...]:
        return tuple(
            choices[0].name
            for choices in self._arguments
            if all(each.kind is ArgumentKind.EXACTLY and each.example is None for each in choices)
        )

    def _signature(self) -> str:
        parameters = []
        for choices in self._arguments:
            parameter, script_type = choices[0].parameter, _script_type(choices)
            if parameter.name in _RESERVED:
                raise Refused(refusals.reserved_name(parameter.name))
            parameter = parameter.replace(annotation=_Code(script_type or "") or parameter.empty)
            if parameter.default is not parameter.empty:
                parameter = parameter.replace(default=_Code(self._literal(parameter.default)))
            parameters.append(parameter)
        return str(inspect.Signature(parameters))[1:-1]

    def _literal(self, value: object) -> str:
        is_finite = type(value) is float and math.isfinite(value)
        return repr(value) if is_finite else self.constants.name(value)

    def _accepts(self, proved: Proved) -> str:
        tests = [self._test(argument) for argument in proved.call_kind]
        for sizes in proved.bounds:
            complaint = (
                f"a trace or export of {self._class_name} holds only for {sizes}; "
                "the module from fx_samepad.transform takes every size"
            )
            limits = f"{sizes.dim}, {sizes.least}, {sizes.most}"
            tests.append(f"samepad_is_within({sizes.argument}, {limits}, {complaint!r})")
        return f"({' and '.join(filter(None, tests)) or True})"

    def _test(self, argument: Argument) -> str:
        name = argument.name
        match argument.kind:
            case ArgumentKind.TENSOR:
                return f"samepad_is_tensor({name})"
            case ArgumentKind.INDEXED:
                return f"samepad_holds_tensors({name})"
            case ArgumentKind.NUMBER:
                return f"samepad_is_number({name}, {type(argument.example).__name__})"
            case ArgumentKind.EXACTLY:
                if is_plain(argument.example):
                    return self.constants.equality(argument.example).format(name)
                return f"{name} is {self.constants.name(argument.example)}"
            case ArgumentKind.EMPTY:
                return f"samepad_is_empty({name})"
        return ""

    def _body(self, graphs: list[fx.Graph], original: str | None) -> Iterator[str]:
        """`original` calls the user's code. A body that is traced or scripted has none."""
        first = 0
        for index, proved in enumerate(self._proved):
            own = graphs[first : first + len(proved.graphs)]
            statements = [
                _Statements(g, self.constants, first + i, original) for i, g in enumerate(own)
            ]
            first += len(own)
            if len(self._proved) == 1:
                yield from _indented(_branches(statements, proved.choice))
                return
            yield f"    if {self._tells_apart(index)}:"
            yield from _indented(_indented(_branches(statements, proved.choice)))
        yield "    raise RuntimeError('this module takes no such arguments')"

    def _tells_apart(self, index: int) -> str:
        """A test for one of the proved kinds of call, in a form that TorchScript compiles."""
        tests = []
        for choices in self._arguments:
            name, kind, example = choices[index].name, choices[index].kind, choices[index].example
            is_none = [a.kind is ArgumentKind.EXACTLY and a.example is None for a in choices]
            if kind is ArgumentKind.EXACTLY and isinstance(example, bool):
                tests.append(name if example else f"not {name}")
            elif any(is_none):
                tests.append(f"{name} is None" if is_none[index] else f"{name} is not None")
        return " and ".join(tests)


class _Code(str):
    """Text that `inspect.Signature` is to write without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _passed(parameter: inspect.Parameter) -> str:
    """How a function hands one of its parameters on."""
    if parameter.kind is parameter.KEYWORD_ONLY:
        return f"{parameter.name}={parameter.name}"
    if parameter.kind is parameter.VAR_KEYWORD:
        return f"**{parameter.name}"
    return f"*{parameter.name}" if parameter.kind is parameter.VAR_POSITIONAL else parameter.name


def _script_type(choices: Sequence[Argument]) -> str | None:
    """An annotation for TorchScript; empty for a tensor, and None where no type will do."""
    parameter = choices[0].parameter
    written, default = annotation_of(parameter), parameter.default
    if default is None or written in _OPTIONAL_TENSOR:
        return "Optional[torch.Tensor]" if written in ("", "Tensor", *_OPTIONAL_TENSOR) else None
    if written in ("int", "float", "bool") or type(default) in (int, float, bool):
        name = written if written in ("int", "float", "bool") else type(default).__name__
        is_pinned = name != "bool" and any(
            argument.kind is ArgumentKind.EXACTLY for argument in choices
        )
        return None if is_pinned else name
    return "" if written in ("", "Tensor") and default is parameter.empty else None


def _branches(statements: Sequence[_Statements], choice: GraphChoice) -> Iterator[str]:
    if isinstance(choice, Branch):
        yield f"if {choice.condition}:"
        yield from _indented(_branches(statements, choice.then))
        yield "else:"
        yield from _indented(_branches(statements, choice.otherwise))
    else:
        yield from statements[choice].lines()


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


class _Statements:
    """One graph as straight-line code. TorchScript wants each branch to have names of its own."""

    def __init__(
        self, graph: fx.Graph, constants: Constants, number: int, original: str | None
    ) -> None:
        self._graph, self._constants, self._number = graph, constants, number
        self._original, self._traced = original, original is None
        self._names: dict[fx.Node, str] = {}

    def lines(self) -> Iterator[str]:
        last_users = {
            operand: node for node in self._graph.nodes for operand in node.all_input_nodes
        }
        for node in self._graph.nodes:
            if node.op == "placeholder":
                self._names[node] = str(node.target)
            elif node.op == "output":
                yield f"return {self._value(node.args[0])}"
            elif SIZE_CHECK in node.meta and not self._traced:
                # The call is about to fail, and the user's code has the error to raise.
                yield f"if not samepad_passes({', '.join(map(self._value, node.args))}):"
                yield f"    return {self._original}"
            else:
                yield from self._statement(node)
                # An eager call frees a tensor only when its name goes.
                for operand in () if self._traced else node.all_input_nodes:
                    if last_users[operand] is node and operand.op != "placeholder":
                        yield f"del {self._names[operand]}"

    def _statement(self, node: fx.Node) -> Iterator[str]:
        stem = node.name.strip("_")
        name = self._names[node] = (
            f"{stem if stem.isidentifier() else 'child' + stem}_{len(self._names)}_v{self._number}"
        )
        if node.target is operator.setitem:
            yield f"{self._subscript(node)} = {self._value(node.args[2])}"
        elif node.target is unpacked:
            iterable, count = map(self._value, node.args)
            items = "".join(f"{name}_{index}, " for index in range(int(count)))
            yield f"({items}) = {iterable}"
            yield f"{name} = ({items})"
        elif node.target in _IN_PLACE:
            operation = _IN_PLACE[node.target]
            target, other = map(self._value, node.args)
            if self._traced and operation != "matmul":  # torch.fx would trace `+=` as `+`
                yield f"{name} = {target}.{IN_PLACE_METHODS[operation]}({other})"
            else:
                yield f"{name} = {target}"
                yield f"{name} {_SIGNS[operation]}= {other}"
        else:
            yield f"{name} = {self._expression(node)}"

    def _expression(self, node: fx.Node) -> str:
        if node.op == "get_attr":
            return expression_for(str(node.target))
        if node.target is operator.getitem:
            return self._subscript(node)
        args = [self._value(value) for value in node.args]
        keywords = [f"{key}={self._value(value)}" for key, value in node.kwargs.items()]
        if node.op == "call_module":
            return f"{expression_for(str(node.target))}({', '.join(args + keywords)})"
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:] + keywords)})"
        if node.target in _INFIX:
            left, right = (f"({arg})" if arg.startswith("-") else arg for arg in args)
            return f"{left} {_INFIX[node.target]} {right}"
        if node.target in _PREFIX:
            return f"{_PREFIX[node.target]}{args[0]}"
        if node.target is getattr:
            return f"{args[0]}.{node.args[1]}"
        function = "abs" if node.target is operator.abs else path_of(node.target)
        return f"{function or self._method_of_a_fold(node)}({', '.join(args + keywords)})"

    def _method_of_a_fold(self, node: fx.Node) -> str:
        assert inspect.ismethod(node.target)
        return f"{self._constants.name(node.target.__self__, 'fold')}.{node.target.__name__}"

    def _subscript(self, node: fx.Node) -> str:
        index = node.args[1]
        if isinstance(index, tuple) and index:
            text = ", ".join(map(self._index, index)) + ","
        else:
            text = self._index(index)
        return f"{self._value(node.args[0])}[{text}]"

    def _index(self, index: object) -> str:
        if not isinstance(index, slice):
            return self._value(index)
        ends = ["" if end is None else self._value(end) for end in (index.start, index.stop)]
        return ":".join(ends if index.step is None else [*ends, self._value(index.step)])

    def _value(self, value: object) -> str:
        if isinstance(value, fx.Node):
            return self._names[value]
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self._value, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, dict):
            items = (f"{key!r}: {self._value(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(value, slice):
            return f"slice{self._value((value.start, value.stop, value.step))}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, torch.device):
            return f"torch.device('{value}')"
        return "..." if value is Ellipsis else repr(value)
