"""Completion in bash, which cuts a word such as 127.0.0.1:60051 at each colon and equals sign."""

import re

from click.shell_completion import BashComplete, CompletionItem, add_completion_class


@add_completion_class
class _Bash(BashComplete):
    _typed = ""  # the part of the last word that bash will not replace

    def get_completion_args(self) -> tuple[list[str], str]:
        args, incomplete = super().get_completion_args()
        *args, incomplete = re.sub(r"\n([:=])\n?", r"\1", "\n".join([*args, incomplete])).split(
            "\n"
        )
        self._typed = "".join(incomplete.rpartition("=")[2].rpartition(":")[:2])
        return args, incomplete

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value.removeprefix(self._typed)}"
