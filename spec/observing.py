"""The `torch` field of a case's JSON."""

from ptfmt._conformance.comparison import difference

RELEASE = "2.13.0"


def observe(oracle, path, value):
    """What torch does with the file: whether its safe loader takes it, and with what result."""
    imports = []
    reply = oracle.load(path, weights_only=True)
    for module in ("torch._dynamo", "torch.distributed.tensor"):
        if not reply["loaded"] and module.encode() in path.read_bytes():
            reply = oracle.load(path, [module], weights_only=True)
            imports = [module] if reply["loaded"] else []
    seen = {"release": RELEASE, "weights_only": reply["loaded"], "imports": imports}
    if value and not reply["loaded"]:
        reply = oracle.load(path, weights_only=False)
    if "crash" in reply:
        return seen | {"verdict": "crashed", "note": reply["crash"]}
    if "error" in reply:
        return seen | {"verdict": "refused", "note": reply["error"]}
    if not value:
        return seen | {"verdict": "wrong", "note": "loads with no error"}
    found = difference(value, reply["value"], strict=True, ignore={"device"})
    return seen | ({"verdict": "wrong", "note": found} if found else {"verdict": "right"})
