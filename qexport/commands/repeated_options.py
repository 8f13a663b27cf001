"""Refuses an option that is given twice with different values. By itself, the parser keeps the last."""

from typing import Any

from typer.core import TyperCommand

from qexport.errors import InputError

BATCH_FIX = "Give it once. For several exports, write a file for `qexport batch`, with lists such as `mode: [A, B]`."
TASKS_FIX = "Give it once, with commas between the tasks."


class SingleValueCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parser = self.make_parser(ctx)
        # The parser has an entry for each spelling, such as --verify and --no-verify. Have them keep every value.
        for option in parser._long_opt.values():
            option.action = option.action.replace("store", "append")
        values, _, given = parser.parse_args(list(args))
        for parameter in given:
            if parameter.param_type_name == "option" and not parameter.multiple:
                self._check(parameter, values[parameter.name or ""])
        return super().parse_args(ctx, args)

    def _check(self, option: Any, values: list[object]) -> None:
        first, *others = dict.fromkeys(values)
        if not others:
            return
        flag, negations = option.opts[0], option.secondary_opts
        if negations:
            raise InputError(f"{flag} and {negations[0]} contradict each other. Give one of them.")
        fix = BATCH_FIX if self.name == "export" else TASKS_FIX if flag == "--tasks" else "Give it once."
        values_given = "twice" if flag == "--system" else f"as {first!r} and as {others[0]!r}"  # private text
        raise InputError(f"{flag} is given {values_given}, and it takes one value. {fix}")
