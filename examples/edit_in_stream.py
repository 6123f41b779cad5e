"""Rename, drop or replace tensors in a checkpoint of any size, in a few tens of MiB.

python examples/edit_in_stream.py examples/model.pt edited.pt --rename head.weight out.weight

The other tensors are never loaded. They stream from one file to the other, checked against their
CRCs, and keep their kind, strides, sharing and attributes. The target may be the source.
"""

import argparse

import numpy as np

import ptfmt


def rename(table, old, new):
    """Change a key and keep its place. The dict stays the same object, with its `_metadata`."""
    if old not in table or new in table:
        raise SystemExit(f"to be renamed, {old!r} must exist and {new!r} must not")
    for key in list(table):
        table[new if key == old else key] = table.pop(key)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--under", metavar="KEY", help="where the state_dict is, if it is nested")
    parser.add_argument("--rename", nargs=2, metavar=("OLD", "NEW"), action="append", default=[])
    parser.add_argument("--drop", metavar="NAME", action="append", default=[])
    parser.add_argument("--replace", nargs=2, metavar=("NAME", "NPY"), action="append", default=[])
    options = parser.parse_args()

    with ptfmt.open(options.source) as ck:
        table = ck.tree if options.under is None else ck.tree[options.under]
        for name in [*options.drop, *dict(options.replace)]:
            if name not in table:
                raise SystemExit(f"{options.source} has no {name!r}")
        for name in options.drop:
            del table[name]
        for name, path in options.replace:
            table[name] = np.load(path, mmap_mode="r")
        for old, new in options.rename:
            rename(table, old, new)
        # Objects of foreign classes go back as they came.
        ptfmt.save(ck.tree, options.target, allow_globals=ck.foreign_globals)


if __name__ == "__main__":
    main()
