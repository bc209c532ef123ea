"""PyTorch's operations in the language of expressions. {0}, {1} and {2} are their arguments."""

from typing import Any

_AS_NAMED = "abs ceil cos exp floor log log10 log2 sigmoid sin sqrt tanh"

_FORMS = {name: name + "({0})" for name in _AS_NAMED.split()} | {
    "add": "{0} + {1}",
    "alias": "{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_left_shift": "{0} << {1}",
    "bitwise_not": "~{0}",
    "bitwise_or": "{0} | {1}",
    "bitwise_right_shift": "{0} >> {1}",
    "bitwise_xor": "{0} ^ {1}",
    "clamp_max": "min({0}, {1})",
    "clamp_min": "max({0}, {1})",
    "div": "{0} / {1}",
    "eq": "{0} == {1}",
    "exp2": "2.0 ** {0}",
    "expm1": "exp({0}) - 1",
    "floor_divide": "{0} // {1}",
    "fmod": "where({0} < 0, -(abs({0}) % abs({1})), abs({0}) % abs({1}))",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "le": "{0} <= {1}",
    "log1p": "log(1 + {0})",
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_not": "{0} == 0",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "logical_xor": "({0} != 0) ^ ({1} != 0)",
    "lshift": "{0} << {1}",
    "lt": "{0} < {1}",
    "masked_fill": "where({1}, {2}, {0})",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "mul": "{0} * {1}",
    "ne": "{0} != {1}",
    "neg": "-{0}",
    "pow": "{0} ** {1}",
    "reciprocal": "1 / {0}",
    "relu": "max({0}, 0)",
    "remainder": "{0} % {1}",
    "rshift": "{0} >> {1}",
    "rsqrt": "1 / sqrt({0})",
    "rsub": "{1} - {0}",
    "sign": "where({0} < 0, -1, where({0} > 0, 1, 0))",
    "silu": "{0} * sigmoid({0})",
    "softplus": "where({0} * {1} > {2}, {0}, log(1 + exp({0} * {1})) / {1})",
    "sub": "{0} - {1}",
    "trunc": "int({0})",
    "where": "where({0}, {1}, {2})",
}

_ON_TRUTH_VALUES = {
    "add": "{0} | {1}",
    "maximum": "{0} | {1}",
    "minimum": "{0} & {1}",
    "mul": "{0} & {1}",
}

_DIVISIONS = {
    "floor": "{0} // {1}",
    "trunc": "where(({0} < 0) ^ ({1} < 0), -(abs({0}) // abs({1})), abs({0}) // abs({1}))",
}

# Their results do not depend on their tensor arguments. None stands for `fill_value`.
FILLS = {
    "full_like": None,
    "new_full": None,
    "new_ones": 1,
    "new_zeros": 0,
    "ones_like": 1,
    "zeros_like": 0,
}


def form_of(name: str, arguments: dict[str, Any], is_truth: bool) -> str | None:
    """`arguments` are all of the operation's, in order. None if it is unknown."""
    if is_truth and name in _ON_TRUTH_VALUES:
        return _ON_TRUTH_VALUES[name]
    if name == "clamp":
        raised = "{0}" if arguments["min"] is None else "max({0}, {1})"
        return raised if arguments["max"] is None else f"min({raised}, {{2}})"
    if name == "div" and arguments.get("rounding_mode") is not None:
        return _DIVISIONS[arguments["rounding_mode"]]
    if name == "round":
        return None if arguments.get("decimals", 0) else "round({0})"
    if name in ("add", "sub", "rsub") and arguments["alpha"] != 1:
        return "{1} - {2} * {0}" if name == "rsub" else _FORMS[name].replace("{1}", "{2} * {1}")
    return _FORMS.get(name)


def known_names() -> list[str]:
    return sorted([*_FORMS, "clamp", "round"])
