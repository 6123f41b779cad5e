"""The bounds on what a file can make ptfmt do, and the account kept against them."""

from __future__ import annotations

from dataclasses import dataclass

from ._errors import Advice, LimitError, UnsupportedError
from ._text import format_bytes, quote

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

# Budgets grow with a file's size, so a structure in memory counts as this much for each value.
BYTES_PER_VALUE = 128


class Steps:
    """What each kind of work costs against `Limits.steps`. A step is about 0.2 microseconds."""

    BYTES_IN_ONE = 8  # of small objects that are made one by one: see `Budget.repeat`
    ITEMS_IN_ONE = 8  # that are hashed or compared in C
    CHARACTERS_IN_ONE = 1024  # that are compared, or bits of an integer

    # Unpickling. Each opcode costs the first, and a slow one adds another.
    OPCODE = 2
    SCATTERED_PUT = 2
    SHORT_TUPLE = 4
    NEW_SET = 8
    SET_ITEMS = 4
    DICT_ITEMS = 8
    LINE = 10
    QUOTED_STRING = 20
    GLOBAL = 12
    PERSISTENT_ID = 14
    INERT_CALL = 14
    BUILDER = 64
    BUILDER_STATE = 32
    ARRAY_FIELD = 16
    CHECKED_OPCODE = 3  # in `check`. Any more, and a long pickle could exceed its budget

    # Dict keys and set items that are not strings
    KEY = 12
    KEY_PART = 8  # a tuple or a frozenset in a key, when it is first seen
    SLOW_HASH = 12  # a value whose hash may be written in Python
    PLACED_KEY = 8
    DICT_JUMP = 1
    SET_JUMP = 3

    # Surveying and naming
    FLAT_CONTAINER = 10
    CONTAINER = 28
    REFERENCE = 3
    EDGE = 4  # in counting the paths to shared tensors

    # Formats
    FILE = 2000  # the smallest shard or rank
    APPENDED_SAVE = 1000  # even the smallest pickle is read through a buffer of many KiB
    NPY_HEADER = 600
    COMPRESSED_PIECE = 200  # a stream may be a few bytes long
    TAR_HEADER = 150
    POSSIBLE_RECORD = 32  # in a damaged archive
    JSON_PAIR_OF_BYTES = 3
    CHUNK_SHAPE = 8
    RANK_NODE = 4
    RANK_PARAMETER = 40
    RANK_PIECE = 40


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one `load` or `open`, files nested inside it included.

    The defaults leave a wide margin over a real checkpoint of 200,000 tensors.
    """

    zip_entries: int = 4_000_000
    directory_bytes: int = 512 * MiB
    small_record_bytes: int = 4 * KiB  # a version or a byte order
    name_bytes: int = 4 * KiB  # of a record or a global
    index_bytes: int = 256 * MiB  # JSON that describes tensors or shards
    shards: int = 100_000
    nested_files: int = 4

    pickle_bytes: int = 1 * GiB  # inline numpy arrays are the likeliest reason to raise it
    opcodes: int = 128_000_000
    memo_entries: int = 32_000_000
    stack_height: int = 32_000_000
    object_bytes: int = 4 * GiB  # an estimate of the memory that unpickled objects take
    integer_bytes: int = 1 * KiB
    key_nodes: int = 16_000_000  # values inside one dict key or set item
    key_collisions: int = 2048  # different keys with one hash

    depth: int = 512  # torch.save itself gives up at about 500
    # The structure's size if nothing in it were shared. ptfmt visits a shared part once, so this
    # only stops one that doubles at every level, which no program could print or copy.
    unfolded_nodes: int = 10**18
    dimensions: int = 64  # numpy's most

    # Each of these three grows by `expansion_ratio` times the size of the input.
    expansion_bytes: int = 4 * GiB  # made by inflating, densifying or padding
    repeated_bytes: int = 64 * MiB  # copies of objects that the file uses again
    steps: int = 11_000_000  # time: under five seconds. An input's first MiB adds nothing to it
    expansion_ratio: int = 32

    def __post_init__(self) -> None:
        for field, value in vars(self).items():
            if type(value) is not int or value < 0:
                raise UnsupportedError(
                    f"Limits.{field} must be an integer of 0 or more, not {quote(value)}"
                )

    def check(self, field: str, amount: int, what: str) -> None:
        """Raise `LimitError` if `amount` of `what` passes the limit called `field`."""
        limit = getattr(self, field)
        if amount > limit:
            raise _too_much(field, amount, limit, what)


DEFAULT_LIMITS = Limits()


class Budget:
    """What one call has used so far of the limits that add up."""

    def __init__(self, limits: Limits | None = None, input_bytes: int = 0) -> None:
        if limits is not None and not isinstance(limits, Limits):
            raise UnsupportedError(f"limits must be a ptfmt.Limits, not {quote(limits)}")
        self.limits = limits or DEFAULT_LIMITS
        self.input_bytes = input_bytes
        self.longest_pickle = 0  # more than the input if that is compressed
        self._spent: dict[str, int] = {}

    def renewed(self) -> Budget:
        """The budget for a later call on the same input."""
        budget = Budget(self.limits, self.input_bytes)
        budget.longest_pickle = self.longest_pickle
        return budget

    def spend(self, field: str, amount: int, what: str) -> None:
        """Add `amount` to the running total for `field`, or raise `LimitError`."""
        total = self._spent.get(field, 0) + amount
        if total > getattr(self.limits, field) and total > self._allowance(field):
            raise _too_much(field, total, self._allowance(field), what)
        self._spent[field] = total

    def _allowance(self, field: str) -> int:
        """The most that may be spent of `field` in all, for an input of this size."""
        limit: int = getattr(self.limits, field)
        return limit + self.limits.expansion_ratio * self._size_for(field)

    def _size_for(self, field: str) -> int:
        """The size of input with which a limit grows."""
        if field == "expansion_bytes":
            return self.input_bytes
        size = max(self.input_bytes, self.longest_pickle)
        if field == "steps":
            return max(size - MiB, 0)
        return size if field == "repeated_bytes" else 0

    def work(self, steps: int, what: str) -> None:
        """Account for time, at the prices in `Steps`."""
        self.spend("steps", steps, what)

    def expand(self, nbytes: int, what: str) -> None:
        """Account for bytes about to be made that the input does not hold."""
        self.spend("expansion_bytes", nbytes, what)

    def allows_repeating(self, nbytes: int) -> bool:
        """Whether `repeat` may take so much in all."""
        amounts = {"repeated_bytes": nbytes, "steps": nbytes // Steps.BYTES_IN_ONE}
        return all(amount <= self._allowance(field) for field, amount in amounts.items())

    def repeat(self, nbytes: int, what: str) -> None:
        """Account for work that a two-byte reference can ask for again and again."""
        self.spend("repeated_bytes", nbytes, what)
        self.spend("steps", nbytes // Steps.BYTES_IN_ONE, what)


def _too_much(field: str, amount: int, limit: int, what: str) -> LimitError:
    show = format_bytes if field.endswith("_bytes") else "{:,}".format
    if field == "steps":
        what = f"with {what}, the work"
    return LimitError(
        f"{what} comes to {show(amount)}, past the limit of {show(limit)}",
        advice=Advice.naming(
            "if you trust the input, pass {} with a higher value",
            (f"limits=ptfmt.Limits({field}=...)", f"--limit {field}=N"),
        ),
    )
