"""Whether a runner ends an answer where the model does."""

from qexport.errors import GateError
from qexport.tokenizer.tokenizer import Tokenizer


def require_stops(tokenizer: Tokenizer) -> None:
    if not tokenizer.stop_tokens():
        raise GateError(
            f"The model in {tokenizer.folder.name} names no stop token, so no answer would end. "
            "Set eos_token in its tokenizer_config.json, or eos_token_id in its generation_config.json."
        )


def check_stops(tokenizer: Tokenizer, actual: list[int], reader: str) -> list[str]:
    """Raises GateError if answers would go on past their end or be cut at ordinary text. Returns warnings."""
    stops, added = tokenizer.stops_by_use(), tokenizer.inner.added_tokens_decoder
    fix = "Use --layout generic, whose runner stops at all of the model's stop tokens and at no others."

    def names(tokens: list[int]) -> str:
        return ", ".join(map(repr, tokenizer.inner.convert_ids_to_tokens(tokens)))

    if stops[0] not in actual:
        raise GateError(f"{reader} would not stop at {names(stops[:1])}, with which the model ends an answer. {fix}")
    extra = [token for token in actual if token not in stops]
    if ordinary := [token for token in extra if token not in added]:
        raise GateError(f"{reader} would cut every answer at the text {names(ordinary)}. {fix}")
    differences = {"also stops at": extra, "has no place for the stop": [stop for stop in stops if stop not in actual]}
    return [f"{reader} {verb} {names(tokens)}. {fix}" for verb, tokens in differences.items() if tokens]
