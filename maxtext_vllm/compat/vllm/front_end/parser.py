"""Changes arguments that vLLM has already added to its parser.

This can go when plugins get hooks to check a command's arguments and to add middleware.
"""

import argparse
from collections.abc import Callable, Collection
from typing import Any

from maxtext_vllm.compat.patch import patch


def set_type(
    parser: argparse.ArgumentParser, names: Collection[str], parse: Callable[[str], Any]
) -> None:
    for action in parser._actions:
        if action.dest in names:
            action.type = parse


def set_default(parser: argparse.ArgumentParser, name: str, value: object) -> None:
    """Changes an argument's default, unless the parser's command serves no HTTP."""
    if any(action.dest == "middleware" for action in parser._actions):
        parser.set_defaults(**{name: value})


def add_middleware(parser: argparse.ArgumentParser, classes: Collection[str]) -> None:
    """Makes `classes` the default middleware, unless the parser's command serves no HTTP."""
    for action in parser._actions:
        if action.dest == "middleware":
            action.default = list(classes)  # The flag appends to this.


def add_opposite(parser: argparse.ArgumentParser, name: str, flag: str) -> None:
    """Adds a flag that turns the argument `name` off. vLLM may add that argument later."""
    if flag not in parser._option_string_actions:
        hidden = argparse.SUPPRESS
        parser.add_argument(flag, dest=name, action="store_false", default=hidden, help=hidden)


def after_parsing(
    parser: argparse.ArgumentParser, complete: Callable[[argparse.Namespace], None]
) -> None:
    """Calls `complete` with the flags and the values of `--config` together. It may change them."""

    @patch(parser, "parse_known_args")
    def parse(original: Any, *args: Any, **kwargs: Any) -> Any:
        namespace, rest = original(*args, **kwargs)
        complete(namespace)
        return namespace, rest
