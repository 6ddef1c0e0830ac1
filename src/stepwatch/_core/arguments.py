"""Checks of the arguments that several helpers take."""

import contextlib
import inspect
import math
import operator
from numbers import Real
from typing import Any, TypeGuard


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_positive(value: object, name: str, kind: str = "a number of seconds") -> None:
    if not is_number(value):
        raise TypeError(f"{name} must be {kind}, such as 2.0, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, such as 2.0, not {value!r}.")


def check_count(value: Any, name: str, least: int = 1) -> int:
    """The value as an int, or an error if it is no whole number of at least `least`."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_margin(margin: object) -> None:
    if not is_number(margin) or not 0 <= float(margin) < math.inf:
        raise ValueError(f"margin must be a fraction of 0 or more (0.02 is 2%), not {margin!r}.")


def check_function(fn: object, what: str, *arguments: str) -> None:
    """Raise unless calling `fn` with the named `arguments` would do its work."""
    wrapper = " ".join(["lambda", *arguments])
    if not callable(fn):
        raise TypeError(
            f"{what} must be a callable, not a {type(fn).__name__}. "
            f"Pass the function and not its result: `{wrapper}: model(x)`, not `model(x)`."
        )
    lazy_kinds = (
        inspect.isgeneratorfunction,
        inspect.iscoroutinefunction,
        inspect.isasyncgenfunction,
    )
    if any(is_kind(fn) for is_kind in lazy_kinds):
        raise TypeError(
            f"{what} is a generator or async function, so calling it does none of its work. "
            f"Pass a function that runs it to the end, such as `{wrapper}: list(fn())`."
        )
    try:
        # A decorator may supply the arguments that the function inside it needs.
        signature = inspect.signature(getattr(fn, "forward", fn), follow_wrapped=False)
    except (TypeError, ValueError):  # Many built-in functions have no signature.
        return
    try:
        signature.bind(*arguments)
    except TypeError as error:
        given = f"one {arguments[0]}" if arguments else "no arguments"
        raise TypeError(
            f"{what} is called with {given}, but: {error}. Wrap it: `{wrapper}: fn(x)`."
        ) from None
