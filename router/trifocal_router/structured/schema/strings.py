"""Rewrites the `format` and `pattern` of strings that llguidance would refuse, as patterns that it takes."""

import re

from trifocal_router.structured.schema.document import Schema, require

_LLGUIDANCE_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# Any string has these formats. They only say what it is for.
_ANNOTATIONS = {"path", "file-path", "directory-path", "binary", "password", "text", "textarea", "markdown", "enum"}
# Each string of the format on the right has the format on the left too.
_NARROWER_FORMATS = {"url": "uri", "iri": "uri", "guid": "uuid", "idn-email": "email", "idn-hostname": "hostname"}

_HEX = "[0-9a-fA-F]"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_IPV4_PREFIX = r"/(3[0-2]|[12]?\d)"
_IPV6_PREFIX = r"/(12[0-8]|1[01]\d|[1-9]?\d)"
_EMAIL = r"[\w+-]+(\.[\w+-]+)*@([A-Za-z0-9]+(-+[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}"
_URI_PART = r"([\w.~!$&'()*+,;=:@/?-]|%" + _HEX + "{2})*"
_URI_REFERENCE = f"{_URI_PART}(#{_URI_PART})?"
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_POINTER = "(/([^/~]|~[01])*)*"
_DECIMAL = r"-?\d+(\.\d+)?"
_HOST_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION_DATE = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"

_REGEX_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # an escape, a class, or one character
_PLAIN_GROUP = re.compile(r"\((?:\?:|(?!\?))(?P<inside>.*)\)", re.DOTALL)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?"


def _ipv6() -> str:
    """Return a regex for eight groups, or for fewer around a `::`."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"{group}(:{group}){{7}}"]
    for before in range(8):
        head = ":".join([group] * before)
        tail = f"({group}(:{group}){{0,{6 - before}}})?" if before < 7 else ""
        forms.append(f"{head}::{tail}")
    return f"({'|'.join(forms)})"


def _ipv4_network() -> str:
    """Return a regex for an address and a prefix length, after which the address has only zero bits."""
    forms = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        whole_bytes, bits = divmod(length - 1, 8)
        last = "|".join(map(str, range(0, 256, 128 >> bits)))
        parts = [_BYTE] * whole_bytes + [f"({last})"] + ["0"] * (3 - whole_bytes)
        forms.append(r"\.".join(parts) + f"/{length}")
    return "|".join(forms)


def _ipv6_network() -> str:
    """Return a regex for a single address, or for some groups, `::` and a prefix length that covers their bits."""
    forms = [f"{_ipv6()}/128", f"::{_IPV6_PREFIX}"]
    for length in range(1, 128):
        whole_groups, bits = divmod(length - 1, 16)
        whole_digits, digit_bits = divmod(bits, 4)
        last_digit = "".join(f"{digit:x}" for digit in range(0, 16, 8 >> digit_bits))
        last = f"{_HEX}{{0,{whole_digits}}}[{last_digit}]" + "0" * (3 - whole_digits)
        group = f"({_HEX}{{1,4}}:)"
        if whole_groups < 7:
            forms.append(f"{group}{{{whole_groups}}}{last}::/{length}")
        if whole_groups:
            forms.append(f"{group}{{1,{whole_groups}}}:/{length}")
    return "|".join(forms)


# Regexes of whole strings. Those for llguidance's own formats serve for names and bare strings, where it has none.
_REGEXES = {
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "uuid": _uuid(_HEX, _HEX),
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)",
    "hostname": rf"{_HOST_LABEL}(\.{_HOST_LABEL})*",
    "email": _EMAIL,
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "ipv4interface": _IPV4 + _IPV4_PREFIX,
    "ipv6interface": _ipv6() + _IPV6_PREFIX,
    "ipvanyinterface": f"{_IPV4}{_IPV4_PREFIX}|{_ipv6()}{_IPV6_PREFIX}",
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"{_ipv4_network()}|{_ipv6_network()}",
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64(r"[\w-]"),
    "uri": f"[a-z][a-z0-9+.-]*:{_URI_REFERENCE}",
    "multi-host-uri": f"[a-z][a-z0-9+.-]*://{_URI_REFERENCE}",
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "fraction": rf"{_DECIMAL}|-?\d+/[1-9]\d*",
    **dict.fromkeys(["int32", "int64"], r"-?\d+"),
    **dict.fromkeys(["uint32", "uint64"], r"\d+"),
    **dict.fromkeys(["float", "double", "decimal"], _DECIMAL),
}

# The look-aheads with which pydantic's decimals and zod's addresses begin, each with a pattern that means the same.
_LOOK_AHEADS = {
    r"(?!^[-+.]*$)": r"[^-+.]",
    r"(?!\.)": r"^([^.][\s\S]*)?$",
    r"(?!.*\.\.)": r"^\.?([^.]\.?)*$",
}
# What follows in pydantic's decimal with `max_digits`. `places` is there if it has `decimal_places` too.
_COUNTED_DECIMAL = re.compile(
    r"\^\[\+-\]\?0\*\(\?:\\d\{0,(?P<whole>\d{1,2})\}\|\(\?=\[\\d\.\]\{1,\d+\}0\*\$\)"
    r"(\\d\*\\\.\\d\*|\\d\{0,\d+\}\\\.\\d\{0,(?P<places>\d+)\})0\*\$\)"
)


def rewrite_format(schema: Schema) -> None:
    """Put a `format` in llguidance's terms. One that cannot be enforced stays, and is refused."""
    name = schema.get("format")
    if not isinstance(name, str) or name in _LLGUIDANCE_FORMATS:
        return
    if name in _NARROWER_FORMATS:
        schema["format"] = _NARROWER_FORMATS[name]
    elif name in _ANNOTATIONS or any(keyword in schema for keyword in ("pattern", "enum", "const")):
        del schema["format"]  # the other keyword spells out what it means
    elif name in _REGEXES:
        del schema["format"]
        schema["pattern"] = f"^({_REGEXES[name]})$"


def rewrite_look_aheads(schema: Schema) -> None:
    """Take the known look-aheads out of a `pattern`, and demand the same without them."""
    pattern = schema.get("pattern")
    if not isinstance(pattern, str):
        return
    for look_ahead, equivalent in _LOOK_AHEADS.items():
        if pattern.startswith(f"^{look_ahead}"):
            pattern = pattern.replace(look_ahead, "", 1)
            require(schema, {"pattern": equivalent})
    if decimal := _COUNTED_DECIMAL.fullmatch(pattern):
        whole = int(decimal["whole"])
        splits = [(digits, whole - digits) for digits in range(whole + 1)]
        if decimal["places"]:
            splits = [(whole, int(decimal["places"]))]
        numbers = "|".join(rf"\d{{0,{before}}}(\.\d{{0,{after}}}0*)?" for before, after in splits)
        pattern = f"^[+-]?0*({numbers})$"
    schema["pattern"] = pattern


def single_pattern(schema: Schema) -> str | None:
    """Return one pattern for all that a schema asks of a string: empty if it asks nothing, None if there is none."""
    keywords = {key: value for key, value in schema.items() if (key, value) != ("type", "string")}
    if keywords.get("format") == "uri":
        keywords = {key: value for key, value in keywords.items() if (key, value) != ("minLength", 1)}
    match keywords:
        case {"pattern": str(pattern), **others} if others.keys() <= {"format"}:
            return pattern
        case {"format": str(name), **others} if not others and name in _ANNOTATIONS:
            return ""
        case {"format": str(name), **others} if not others and name in _REGEXES:
            return f"^({_REGEXES[name]})$"
    if not keywords:
        return ""
    if keywords.keys() <= {"minLength", "maxLength"} and all(type(value) is int for value in keywords.values()):
        return rf"^[\s\S]{{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}}$"
    return None


def whole_string_regexes(schema: Schema) -> list[str]:
    """Return regexes for Lark that a string matches whole if it meets a rewritten schema's own keywords."""
    from llguidance import regex_to_lark  # here, as most servers never need it

    regexes = []
    if "pattern" in schema:
        regexes.append(_without_search(schema["pattern"]))
    if "format" in schema:
        regexes.append(_REGEXES[schema["format"]])
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        regexes.append(f"(?s:.){{{int(schema.get('minLength', 0))},{most}}}")
    return [regex_to_lark(regex, use_ascii="dw") for regex in regexes]


def _without_search(pattern: str) -> str:
    """Return a regex of the whole strings in which a pattern is found. It has no anchors at its alternatives' ends."""
    alternatives: list[list[str]] = [[]]  # each as its pieces, among which a group is one
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        if depth:
            alternatives[-1][-1] += piece
        elif piece == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
        depth += (piece == "(") - (piece == ")")

    regexes = []
    for pieces in alternatives:
        if len(pieces) == 1 and (group := _PLAIN_GROUP.fullmatch(pieces[0])):
            regexes.append(_without_search(group["inside"]))
            continue
        before = "" if pieces[:1] == ["^"] else "(?s:.*)"
        after = "" if pieces[-1:] == ["$"] else "(?s:.*)"
        middle = "".join(piece for piece in pieces if piece not in ("^", "$"))
        regexes.append(f"{before}(?:{middle}){after}")
    return "|".join(regexes)
