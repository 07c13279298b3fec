"""Lists the differences from a release that would break its users. Growth is no such difference."""

from inspect import Parameter

from released.interface import parse_signature

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def interface_breaks(old, new):
    breaks = []
    for name, was in old.items():
        if (now := new.get(name)) is None:
            breaks.append(f"{name} is gone")
            continue
        # A class can be called wherever a function was.
        if now["kind"] != was["kind"] and (was["kind"], now["kind"]) != ("function", "class"):
            breaks.append(f"{name} changed from {was['kind']} to {now['kind']}")
            continue
        lost = [base for base in was.get("types", []) if base not in now["types"]]
        breaks += [f"{name} is no longer a {base}" for base in lost]
        if "signature" in was:
            problems = signature_breaks(was["signature"], now["signature"])
            breaks += [f"{name}: {problem}" for problem in problems]
    return breaks


def signature_breaks(old_text, new_text):
    old, new = (parse_signature(text).parameters for text in (old_text, new_text))
    old_kinds, new_kinds = ({p.kind for p in side.values()} for side in (old, new))
    positional = [p for p in new.values() if p.kind in _POSITIONAL]
    breaks, matched = [], set()
    for place, was in enumerate(old.values()):
        if was.kind in _VARIADIC:
            if was.kind not in new_kinds:
                breaks.append(f"{was} is gone")
            elif was.kind is Parameter.VAR_POSITIONAL and len(positional) > place:
                breaks.append(f"{positional[place].name} takes what went to {was}")
            continue
        is_unnamed = was.kind is Parameter.POSITIONAL_ONLY
        at_place = positional[place] if place < len(positional) else None
        now = at_place if is_unnamed else new.get(was.name)
        if now is None:
            breaks.append(f"{was.name} is gone")
            continue
        matched.add(now.name)
        if was.kind in _POSITIONAL and now is not at_place:
            breaks.append(f"{was.name} is no longer at position {place}")
        if not is_unnamed and now.kind not in _BY_KEYWORD:
            breaks.append(f"{was.name} can no longer be passed by name")
        if is_unnamed and now.kind in _BY_KEYWORD and Parameter.VAR_KEYWORD in old_kinds:
            breaks.append(f"{now.name} takes a keyword that was passed on")
        # By repr, because 0 == False.
        if was.default is not was.empty and repr(now.default) != repr(was.default):
            breaks.append(f"{was} became {now}")
    return breaks + [
        f"{p.name} is new and required"
        for p in new.values()
        if p.name not in matched and p.default is p.empty and p.kind not in _VARIADIC
    ]


def command_breaks(old, new):
    breaks = [f"{command} is gone" for command in old if command not in new]
    for command in filter(new.__contains__, old):
        before, after = old[command], new[command]
        breaks += [f"{command} {name} is gone" for name in before if name not in after]
        for name, now in after.items():
            # A new spelling of an old flag is held to what that flag promised.
            known = [before[other] for other in (name, *now["spellings"]) if other in before]
            problems = _argument_breaks(known[0] if known else None, now)
            breaks += [f"{command} {name} {problem}" for problem in problems]
    return breaks


def _argument_breaks(was, now):
    if now["required"] and not (was and was["required"]):
        yield "is now required"
    if was is None:
        return
    # Every use of a flag that took one value still parses if that value becomes optional.
    if now["arity"] != was["arity"] and (was["arity"], now["arity"]) != (1, "?"):
        yield f"changed its arity from {was['arity']} to {now['arity']}"
    if not was["required"] and now["default"] != was["default"]:
        yield f"changed its default from {was['default']} to {now['default']}"
    if now["choices"] and not (was["choices"] and set(was["choices"]) <= set(now["choices"])):
        yield f"is now limited to {now['choices']}"


def value_breaks(old, new):
    """For flat dicts whose values are promised too."""
    return [
        f"{key} changed from {value!r} to {new[key]!r}" if key in new else f"{key} is gone"
        for key, value in old.items()
        if key not in new or repr(new[key]) != repr(value)
    ]


def json_breaks(old, new):
    """Compares the version, the keys and the types. Other values differ from run to run."""
    version = value_breaks({"format_version": old["format_version"]}, new)
    return version or list(_shape_breaks([old], [new], ""))


def _shape_breaks(olds, news, path):
    """Takes all the values at one path together, since one entry's list may be empty by chance."""
    if olds and not news:
        yield f"{path} is gone"
        return
    allowed = {type(value) for value in olds}
    if float in allowed:
        allowed.add(int)  # Whatever reads a fraction can read a whole number.
    if olds and (others := {type(value) for value in news} - allowed):
        yield f"{path} changed its type to {min(other.__name__ for other in others)}"
        return
    old_dicts, new_dicts = ([v for v in side if isinstance(v, dict)] for side in (olds, news))
    for key in dict.fromkeys(key for entry in old_dicts for key in entry):
        before, after = ([d[key] for d in side if key in d] for side in (old_dicts, new_dicts))
        if len(before) == len(old_dicts) and len(after) < len(new_dicts):
            yield f"{path}.{key} is gone"
        else:
            yield from _shape_breaks(before, after, f"{path}.{key}")
    if list in allowed:
        items = ([i for v in side if isinstance(v, list) for i in v] for side in (olds, news))
        yield from _shape_breaks(*items, f"{path}[]")
