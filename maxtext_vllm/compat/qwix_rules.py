"""Reads the LoRA rules that Qwix keeps, privately, on an adapted model.

This can go when the model's state records LoRA's scale.
"""

import re
from collections.abc import Iterable
from typing import Any


def providers(modules: Iterable[Any]) -> list[Any]:
    """One for each time that Qwix was applied to any of the modules."""
    return [module._qwix_provider for module in modules if hasattr(module, "_qwix_provider")]


def matmul_rule(provider: Any, module: Any) -> Any | None:
    """The rule by which Qwix adapts the module's `dot_general`: the first that matches."""
    path = "/".join(map(str, getattr(module, "qwix_path", ())))
    for rule in provider._rules:
        covers_matmul = not rule.op_names or "dot_general" in rule.op_names
        if covers_matmul and re.fullmatch(rule.module_path, path):
            return rule
    return None
