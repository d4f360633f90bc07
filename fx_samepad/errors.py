"""The package's exception and warning, and the wording of errors."""

import importlib

from .core.specialize import SPECIALIZED


class SamePadError(RuntimeError):
    """Padding code could not be converted, or a model failed a check. The model is unchanged."""


class _WithCause(SamePadError):
    """A caller that goes on without the failed step reports `cause`, with advice of its own."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause.removesuffix('.')}. {advice}" if advice else cause)
        self.cause = cause


class Untraced(_WithCause):
    """torch.fx cannot trace the model, or its trace would be wrong."""


class NotCopied(_WithCause):
    """Something that refers to the model would go on referring to it, and not to its copy."""


class GuardFailed(SamePadError):
    """An input lacks the remainders that `specialize_for` declared."""


class SamePadWarning(UserWarning):
    """Some padding code was left as it was, or a call ran whole. The result is still right."""


def failed_a_guard(error: BaseException) -> bool:
    """A graph is plain torch, so it has no class of ours to raise, and only its message tells."""
    if isinstance(error, SamePadError):
        return isinstance(error, GuardFailed)
    return SPECIALIZED in str(error)


def describe(error: BaseException) -> str:
    """One line on an exception, to quote in another message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def require(extra: str, *packages: str) -> None:
    """Fail with the name of the extra to install if an optional package is missing."""
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ImportError(
                f"this needs {package}: install fx_samepad with its '{extra}' extra, "
                f"as in pip install '.[{extra}]' (fx-samepad[{extra}])"
            ) from error
