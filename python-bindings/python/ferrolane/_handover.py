"""Why a call goes to scikit-learn. docs/compatibility.md lists the same reasons."""

from enum import StrEnum


class Reason(StrEnum):
    POSITIVE = "positive is set"
    SOLVER = "the solver is iterative"
    NEGATIVE = "the weights or penalties are out of range"
    CALLABLE_INIT = "init is a callable"
    SPARSE = "the input is sparse"
    DTYPE = "the input is not real numbers of up to 64 bits"
    ARRAY_API = "array API dispatch is on and the input is not from NumPy"
    MODEL = "the fitted attributes are not dense float32 or float64 arrays that suit the input"
    OVERRIDDEN = "a method that would be bypassed is overridden"
    HOOK = "this scikit-learn lacks a private hook that is needed"


class HandOver(Exception):
    """Raised within an accelerated method to have scikit-learn's own run instead."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason
