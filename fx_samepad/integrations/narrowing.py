"""Which of the sizes that the user left open an exported program no longer covers."""

from __future__ import annotations

from torch import nn
from torch.export import ExportedProgram


def narrowed_sizes(
    module: nn.Module,
    program: ExportedProgram,
    args: tuple[object, ...],
    kwargs: dict[str, object] | None,
    dynamic_shapes: object,
) -> list[str]:
    """Constraints such as `h % 2 == 0` that `program` needs and `module` does not."""
    return []
