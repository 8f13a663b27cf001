"""Edits of a tokenizer.json that make pytorch-tokenizers, the runtime's C++ library, read it as transformers does.

The results are for that library alone: their regular expressions are PCRE2's.
"""

import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

Content = dict[str, Any]
Step = dict[str, Any]

MARK = "\ufdd0"  # a code point that Unicode keeps out of text
STEP_LISTS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# The pieces that each behaviour of a Split keeps.
PIECES = {
    "Isolated": "{match}|{gap}",
    "Contiguous": "{match}+|{gap}",
    "MergedWithPrevious": "{gap}{match}?|{match}",
    "MergedWithNext": "{match}{gap}?|{gap}",
    "Removed": "{match}(*SKIP)(*FAIL)|{gap}",
}
INVERTED_PIECES = PIECES | {
    "MergedWithPrevious": PIECES["MergedWithNext"],
    "MergedWithNext": PIECES["MergedWithPrevious"],
    "Removed": r"(?!\z){match}",  # without a lookahead the library would take RE2, whose \s and \w are ASCII
}
# Pre-tokenizers that the library lacks, and the delimiter, behaviour and inversion of the Split that equals each.
AS_SPLIT = {
    "Punctuation": (r"[!-/:-@\[-`{-~\p{P}]", "Isolated", False),
    "Whitespace": (r"\w+|[^\w\s]+", "Removed", True),
    "WhitespaceSplit": (r"\s", "Removed", False),
}


class Marker(NamedTuple):
    """An added token in a chat template."""

    following: str  # the template's own text after it, up to the next marker or message
    strips: bool  # whether the token takes the white space after it


def rewrite(content: Content, markers: Collection[Marker] = ()) -> Content:
    """The same tokenizer without the steps that the library lacks or gets wrong.

    The library treats each stretch between added tokens as a text of its own. Where transformers does not, such a
    stretch is recognized by how it starts in the chat template, which `markers` tell.
    """
    normalizers = _stripping(markers) + [new for old in steps(content, "normalizer") for new in _normalizers(old)]
    splitters = steps(content, "pre_tokenizer")
    if splitters and splitters[0]["type"] == "Metaspace":
        metaspace, *splitters = splitters
        normalizers = _with_metaspace(normalizers, metaspace, markers)
        if metaspace.get("split", True):
            splitters.insert(0, _split(re.escape(metaspace["replacement"]), "MergedWithNext", invert=False))
    # The runner decodes each token alone, so a step that strips a text's first space would strip them all.
    decoders = [
        replace(step["replacement"], " ") if step["type"] == "Metaspace" else step
        for step in steps(content, "decoder")
        if step["type"] != "Strip"
    ]
    content = with_steps(content, "normalizer", normalizers)
    content = with_steps(content, "pre_tokenizer", list(map(_splitter, splitters)))
    return _with_mergeable_spaces(with_steps(content, "decoder", decoders))


def steps(content: Content, part: str) -> list[Step]:
    """The steps of a part such as the normalizer, with its sequences flattened."""
    step = content.get(part)
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for item in step[STEP_LISTS[part]] for inner in steps({part: item}, part)]
    return [step]


def with_steps(content: Content, part: str, new: list[Step]) -> Content:
    sequence = {"type": "Sequence", STEP_LISTS[part]: new}
    return content | {part: sequence if len(new) > 1 else next(iter(new), None)}  # the library refuses an empty one


def replace(old: str, new: str, kind: str = "String") -> Step:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def with_start(content: Content, start: list[int]) -> Content:
    """A runner that asks for a BOS gets all that the post-processor adds. Make that `start`, and nothing after."""
    text = {"Sequence": {"id": "A", "type_id": 0}}
    adding = [step for step in steps(content, "post_processor") if step["type"] != "ByteLevel"]
    if [_template_ids(step) for step in adding] in ([[*start, None]], [] if not start else None):
        return content
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "start", "type_id": 0}}, text],
        "special_tokens": {"start": {"id": "start", "ids": start}},
    }
    return with_steps(content, "post_processor", [template] if start else [])


def with_vocabulary(content: Content, vocabulary: dict[str, int]) -> Content:
    return content | {"model": content["model"] | {"vocab": vocabulary}}


def within_vocabulary(content: Content, size: int) -> Content:
    """Without the tokens from `size` on."""
    content = content | {"added_tokens": [token for token in content["added_tokens"] if token["id"] < size]}
    return with_vocabulary(content, {name: id_ for name, id_ in content["model"]["vocab"].items() if id_ < size})


def with_unmatched(content: Content, names: Collection[str]) -> Content:
    """These tokens still decode as before, but no text is looked up as one of them."""
    if not names:
        return content
    vocabulary = {name + MARK * (name in names): id_ for name, id_ in content["model"]["vocab"].items()}
    return with_steps(with_vocabulary(content, vocabulary), "decoder", [replace(MARK, ""), *steps(content, "decoder")])


def oldest_release(content: Content) -> str:
    """The oldest ExecuTorch whose library splits text as this file says. Found with the wheels of 1.1 to 1.5."""
    splitters, names = steps(content, "pre_tokenizer"), sorted(token["content"] for token in content["added_tokens"])
    # Up to 1.3, ByteLevel always splits with GPT-2's expression, and an added token can hide a longer one.
    if any(step["type"] == "ByteLevel" and not step.get("use_regex", True) for step in splitters):
        return "1.4"
    if any(second.startswith(first) for first, second in itertools.pairwise(names)):
        return "1.4"
    prepends = any(step["type"] == "Prepend" for step in steps(content, "normalizer"))
    return "1.2" if prepends or not splitters or content["model"].get("byte_fallback") else "1.1"


def _normalizers(step: Step) -> list[Step]:
    if step["type"] == "NFC":  # the library's strips accents, so text is composed before it gets there
        return []
    if step["type"] == "Strip":
        sides = {"strip_left": r"(?=\s)\A\s+", "strip_right": r"\s+(?=\z)"}
        return [replace(pattern, "", "Regex") for side, pattern in sides.items() if step[side]]
    return [step]


def _stripping(markers: Collection[Marker]) -> list[Step]:
    """The library ignores `rstrip`, with which Phi-3's markers take the line break that its template writes."""
    taken = {marker.following[:1] for marker in markers if marker.strips}
    kept = {marker.following[:1] for marker in markers if not marker.strips}
    return [replace(rf"\A(?={space})\s+", "", "Regex") for space in sorted(taken - kept) if space.isspace()]


def _with_metaspace(normalizers: list[Step], metaspace: Step, markers: Collection[Marker]) -> list[Step]:
    """Normalizers that do its work. A mark stands for the leading space, since a text gets no second one."""
    scheme, mark = metaspace["prepend_scheme"], {"type": "Prepend", "prepend": MARK}
    if scheme == "always":
        normalizers = [*normalizers, mark]
    if scheme == "first":
        later = "|".join(sorted({re.escape(marker.following) for marker in markers}))
        normalizers = [mark, *([replace(f"{MARK}(?={later})", "", "Regex")] if markers else []), *normalizers]
    if scheme != "never":
        normalizers = [*normalizers, replace(f"{MARK} ", " "), replace(MARK, " ")]
    return [*normalizers, replace(" ", metaspace["replacement"])]


def _splitter(step: Step) -> Step:
    if step["type"] in AS_SPLIT:
        delimiter, behavior, invert = AS_SPLIT[step["type"]]
        return _split(delimiter, step.get("behavior", behavior), invert)
    if step["type"] == "CharDelimiterSplit":
        return _split(re.escape(step["delimiter"]), "Removed", invert=False)
    if step["type"] != "Split":
        return step
    if "Regex" in step["pattern"]:
        return _split(step["pattern"]["Regex"], step["behavior"], step["invert"])
    if step["invert"] or step["behavior"] in ("MergedWithNext", "Contiguous"):
        return _split(re.escape(step["pattern"]["String"]), step["behavior"], step["invert"])
    return step


def _split(delimiter: str, behavior: str, invert: bool) -> Step:
    """Whatever its behaviour, the library keeps only what a Split's expression matches. So match each piece."""
    match = f"(?m:{delimiter})"  # in transformers, ^ and $ hold at each line
    pieces = (INVERTED_PIECES if invert else PIECES)[behavior].format(match=match, gap=rf"(?:(?:(?!{match})[\s\S])+)")
    return {"type": "Split", "pattern": {"Regex": pieces}, "behavior": "Isolated", "invert": False}


def _with_mergeable_spaces(content: Content) -> Content:
    """The library never merges into an added token, and Gemma's runs of spaces are both added and merged."""
    vocabulary = content["model"]["vocab"]
    spaces = {step["content"] for step in steps(content, "normalizer") if step.get("pattern") == {"String": " "}}
    added = [
        token
        for token in content["added_tokens"]
        if not (set(token["content"]) <= spaces and token["content"] in vocabulary)
    ]
    return content | {"added_tokens": added}


def _template_ids(step: Step) -> list[int | None]:
    """What a post-processor makes of a text, for which None stands."""
    return [
        token
        for piece in step.get("single", [])
        for token in (step["special_tokens"][piece["SpecialToken"]["id"]]["ids"] if "SpecialToken" in piece else [None])
    ]
