"""What is remembered so that a file that is opened and saved again has the same bytes.

A pickle records more than values. Its memo goes by identity, so it shows which strings and tuples
were one object, and it keeps whichever of several equivalent forms its writer chose. Each item
below preserves one such fact. None changes a value, and none can stand in for another.

- `StringIdentities`, here: which single characters, and which "latin1", were one object. Other
  strings need nothing, since each opcode makes an object and each GET shares one.
- `fresh`, here: the reverse, for reducers. torch makes some strings anew for each use, such as a
  device's type, so the emitter must not find ptfmt's one copy in its memo.
- A storage's tag: the very "storage" string that opened the file's persistent ids. In torch it is
  a literal, which a key of the user's dict may share.
- `OrderedSet`: the order of a set's items in the file, which a rebuilt set may not have.
- A jagged tensor's `Spelling`: which fields the file gave as keywords and which again in its
  state, in what order, and under which string objects.
- A tensor's `_empty_state`: whether having no attributes was written as {} or as None.
- A tensor's `_slots`: which of its attributes were written as slots.
- `Origins`: the calls that made numpy values, which are written as they came when they are inside
  a foreign object. Unlike the rest this is more than bytes, as that object's class depends on it.

`Context.lossless` is true for `open` and false for `load`, whose result holds ordinary Python
values. When it is false, no `OrderedSet` or `Spelling` is made. The rest is always kept.
"""

from __future__ import annotations

import re

_PUT = rb"(?:q.|r....)"
_LATIN1 = rb"X\x06\0\0\0(latin1)" + _PUT
_CHARACTER = rb"X(?:\x01\0\0\0(.)|\x02\0\0\0([\xc2\xc3].))" + _PUT
_END_OF_CALL = rb"\x86" + _PUT + b"R"
_IN_BYTES = (rb"%b(?:%b|h.|j....)%b" % (_CHARACTER, _LATIN1, _END_OF_CALL), _LATIN1 + _END_OF_CALL)


def fresh(value: str) -> str:
    """An equal string that is another object. The memo goes by identity, so this changes bytes."""
    return "".join((value, ""))


class StringIdentities:
    """Keeps loaded strings as distinct, or as shared, as they were when the file was written.

    Two string opcodes mean two objects, and saving again must see two. But CPython decodes a single
    character to one shared object, and the emitter, like pickle, uses those very objects and the
    literal "latin1" to write bytes. So of the opcodes for such a string, one gets the shared object
    and the rest get fresh ones. The one is the opcode inside a bytes value if there is one, and
    otherwise the first.
    """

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
        if b"_codecs\nencode" not in self._data:
            return found
        for pattern in _IN_BYTES:
            for match in re.finditer(pattern, self._data, re.DOTALL):
                for number, text in enumerate(match.groups(), 1):
                    if text:
                        found.setdefault(text, match.start(number))
        return found
