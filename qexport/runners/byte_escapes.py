"""llama_main prints no token that is a lone byte outside printable ASCII, which drops rare characters from an answer.

So `deploy` gives it a tokenizer that decodes each such byte as an escape, and reads the escapes back.
"""

import re

from qexport.tokenizer.tokenizer_json import Content, replace, steps, with_steps

ESCAPE = "<|byte:{:02X}|>"
ESCAPES = re.compile(r"(?:<\|byte:[0-9A-F]{2}\|>)+")
UNPRINTED = [byte for byte in range(256) if byte > 126 or (byte < 32 and not bytes([byte]).isspace())]


def with_escapes(content: Content) -> Content:
    from transformers.convert_slow_tokenizer import bytes_to_unicode  # transformers is slow to import

    decoders = steps(content, "decoder")
    is_byte_level = any(step["type"] == "ByteLevel" for step in decoders)
    spelled = bytes_to_unicode() if is_byte_level else {byte: f"<0x{byte:02X}>" for byte in UNPRINTED}
    escaping = [replace(spelled[byte], ESCAPE.format(byte)) for byte in UNPRINTED]
    return with_steps(content, "decoder", escaping + decoders)


def unescape(text: str) -> str:
    def characters(run: re.Match[str]) -> str:
        return bytes.fromhex("".join(re.findall("[0-9A-F]{2}", run[0]))).decode(errors="replace")

    return ESCAPES.sub(characters, text)
