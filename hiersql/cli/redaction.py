"""Usage errors without the passwords of the arguments that they quote."""

from typing import Any

import typer
from typer.core import TyperGroup

from hiersql.utils.urls import redact_passwords


class RedactingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            error.message = redact_passwords(error.message)
            raise
