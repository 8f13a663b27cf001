"""The flags that several commands share, for what every prompt has and for the gates on the user's data."""

from pathlib import Path
from typing import Annotated

from typer import Option

System = Annotated[str | None, Option(help="The system prompt; '' for none. Default: the bundle's or the data's.")]
Tools = Annotated[str | None, Option(metavar="FILE", help="A JSON file with the tools' schemas.")]
TemplateOption = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="A variable of the chat template: enable_thinking=false.")
]
MaxPerplexity = Annotated[float | None, Option(help="Exit 3 above this perplexity on the data.")]
MinExact = Annotated[str | None, Option(metavar="SHARE", help="Exit 3 if fewer answers equal the data's: 0.9.")]


Image = Annotated[list[Path] | None, Option(metavar="FILE", help="A picture to go with the prompt. Repeat for more.")]
