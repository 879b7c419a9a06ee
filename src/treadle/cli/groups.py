"""Groups of commands."""

import importlib
from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class LazyGroup(click.Group):
    """Imports only the command that runs, so none pays for another's libraries."""

    def __init__(self, *arguments: Any, modules: Mapping[str, str], **options: Any) -> None:
        """`modules` has each command's, under treadle.cli."""
        super().__init__(*arguments, **options)
        self._modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return None
        module = importlib.import_module(f"treadle.cli.{self._modules[cmd_name]}")
        commands = (each for each in vars(module).values() if isinstance(each, click.Command))
        return next(each for each in commands if each.name == cmd_name)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        """Without the commands' descriptions, which would take every import."""
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name) for name in self._modules if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)


class ListingGroup(click.Group):
    """Runs its `list` command when no other is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        begins_with_word = bool(args) and not args[0].startswith("-")
        options = (each for each in self.commands["list"].params if isinstance(each, click.Option))
        with_value = {flag for each in options if not each.is_flag for flag in each.opts}
        words = {word for before, word in pairwise(["", *args]) if before not in with_value}
        names_command = begins_with_word or {*self.commands, *ctx.help_option_names} & words
        if not (names_command or ctx.resilient_parsing):  # the latter while a shell completes
            args = ["list", *args]
        return super().parse_args(ctx, args)
