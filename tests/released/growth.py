"""Which changes between two tables of `interface.describe` would break a user's program."""

POSITIONAL = ("positional_only", "positional_or_keyword")
VARIADIC = ("var_positional", "var_keyword")

# A parameter or an argument may change from a key to one of its values: all old uses still work.
WIDER_KINDS = {
    "positional_only": ["positional_or_keyword"],
    "keyword_only": ["positional_or_keyword"],
}
WIDER_COUNTS = {"1": ["?", "+", "*"], "?": ["*"], "+": ["*"]}


def breaks(old, new):
    """A sentence for each way in which `new` is more than a growth of `old`."""
    found = []
    for name, facts in old.items():
        if name not in new:
            found.append(f"{name}: is gone")
            continue
        for fact, before in facts.items():
            causes = fact_breaks(name, fact, before, new[name].get(fact))
            found += [f"{name}: {cause}" for cause in causes]
        if is_exception(facts):
            # Such a base would change which of a program's `except` clauses catches it.
            gained = set(new[name].get("bases", ())) - set(facts["bases"])
            found += [f"{name}: is now a {base}" for base in sorted(gained) if base in old]

    for name, facts in new.items():
        command = name.rpartition(" ")[0]
        if facts.get("required") and name not in old and command in old:
            found.append(f"{name}: is new and required")
    return found


def is_exception(facts):
    return bool({"ValueError", "UserWarning"} & set(facts.get("bases", ())))


def fact_breaks(name, fact, before, after):
    if fact == "parameters" and after is not None:
        return list(parameter_breaks(before, after, may_rise=name == "Limits"))
    if fact == "positionals" and after is not None:
        return list(positional_breaks(before, after))
    if after == before or has_grown(fact, before, after):
        return []
    return [f"{fact} changed from {before!r} to {after!r}"]


def has_grown(fact, before, after):
    if fact == "repeatable":
        return after is True
    if fact == "required":
        return after is False
    if fact == "values":
        # A flag that took more values would swallow the positionals after it.
        return (before, after) == ("1", "?")
    if fact == "choices":
        return after is None or (before is not None and set(before) <= set(after))
    if fact == "bases":
        return set(before) <= set(after or ())
    return False


def parameter_breaks(old, new, *, may_rise):
    today = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for old_place, (name, old_kind, old_default) in enumerate(old):
        if name not in today:
            yield f"parameter {name} is gone"
            continue
        place, kind, default = today.pop(name)
        if kind != old_kind and kind not in WIDER_KINDS.get(old_kind, ()):
            yield f"parameter {name} changed from {old_kind} to {kind}"
        elif old_kind in POSITIONAL and place != old_place:
            yield f"parameter {name} has moved"
        if old_default in (None, default):
            continue
        if not (may_rise and str(default).isdigit() and int(default) > int(old_default)):
            yield f"the default of {name} changed from {old_default} to {default or 'required'}"

    for name, (_, kind, default) in today.items():
        if default is None and kind not in VARIADIC:
            yield f"parameter {name} is new and required"


def positional_breaks(old, new):
    for place, (name, count) in enumerate(old):
        allowed = [[name, wider] for wider in [count, *WIDER_COUNTS.get(count, ())]]
        if place >= len(new) or new[place] not in allowed:
            yield f"positional {name} is gone, has moved or takes fewer values"
    for name, count in new[len(old) :]:
        if count not in ("?", "*"):
            yield f"positional {name} is new and required"
