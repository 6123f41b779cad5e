"""Keeping loaded strings as distinct, or as shared, as they were when the file was written.

Two string opcodes mean two objects, and saving again must see two. But CPython decodes a single
character to one shared object, and the emitter, like pickle, uses those very objects and the
literal "latin1" to spell bytes. So of the opcodes for such a string, one gets the shared object
and the rest get fresh ones. The one is the opcode inside a bytes value if there is one, and
otherwise the first.
"""

from __future__ import annotations

import re

_PUT = rb"(?:q.|r....)"
_LATIN1 = rb"X\x06\0\0\0(latin1)" + _PUT
_CHARACTER = rb"X(?:\x01\0\0\0(.)|\x02\0\0\0([\xc2\xc3].))" + _PUT
_END_OF_CALL = rb"\x86" + _PUT + b"R"
_IN_BYTES = (rb"%b(?:%b|h.|j....)%b" % (_CHARACTER, _LATIN1, _END_OF_CALL), _LATIN1 + _END_OF_CALL)


class StringIdentities:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._shared_at: dict[bytes, int] | None = None

    def choose(self, text: str, position: int) -> str:
        """The object for `text`, a single character or "latin1", whose bytes are at `position`."""
        if self._shared_at is None:
            self._shared_at = self._find_bytes_values()
        if self._shared_at.setdefault(text.encode("utf-8", "surrogatepass"), position) != position:
            return fresh(text)
        return "latin1" if text == "latin1" else text

    def _find_bytes_values(self) -> dict[bytes, int]:
        found: dict[bytes, int] = {}
        for pattern in _IN_BYTES if b"_codecs\nencode" in self._data else ():
            for match in re.finditer(pattern, self._data, re.DOTALL):
                for number, text in enumerate(match.groups(), 1):
                    if text:
                        found.setdefault(text, match.start(number))
        return found


def fresh(value: str) -> str:
    """An equal string that is another object. The memo goes by identity, so this changes bytes."""
    return "".join((value, ""))
