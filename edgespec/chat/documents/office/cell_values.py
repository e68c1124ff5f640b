"""A spreadsheet's values as text: with all their digits, and with what a number format says that they are."""

import datetime
import re
from collections.abc import Callable
from functools import partial
from unicodedata import category

# By their ids. The others show a plain number, and all dates and times are written alike.
BUILT_IN_FORMATS = {
    **dict.fromkeys((5, 6, 7, 8, 42, 44), '"$"0'),
    **dict.fromkeys((9, 10), "0%"),
    **dict.fromkeys((*range(14, 23), *range(27, 37), 45, 47, *range(50, 59)), "yyyy-mm-dd"),
    46: "[h]:mm:ss",
}
_DURATION = re.compile(r"\[(?:h+|m+|s+)\]", re.IGNORECASE)
_DAY_MILLISECONDS = 86_400_000
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')
_SECTION = re.compile(rf"(?:{_LITERAL.pattern}|[^;])+")  # for positive values, negative ones and zero
_CURRENCY = re.compile(r"\[\$([^\]-]*)")
_DIGITS = re.compile(r"general|[0#?](?:.*[0#?])?[.,]*|@", re.IGNORECASE)


def number_writer(number_format: str, is_from_1904: bool) -> Callable[[float], str]:
    """Rounding and thousands separators are not copied, since they lose digits and differ by locale."""
    sections = _SECTION.findall(number_format) or ["General"]
    first = sections[0]
    is_duration = any(map(_DURATION.fullmatch, _LITERAL.findall(first)))
    if is_duration or re.search("[dmyhs]", _LITERAL.sub("", first), re.IGNORECASE):
        return partial(_date, is_from_1904=is_from_1904, is_duration=is_duration)
    if re.fullmatch(r"0[0 -]*0", code := _shown(first)) and "0" not in "".join(_LITERAL.findall(first)):
        return partial(_coded, code=code)
    is_conditional = bool(re.search(r"\[[<>=]", number_format))
    write = partial(_with_unit, is_conditional=is_conditional, has_hyphen="-" in _shown(first))
    positive, negative, zero = map(write, [*sections, first, first][:3])
    return lambda value: positive(value) if value > 0 else f"-{negative(-value)}" if value else zero(0)


def iso_moment(text: str) -> str:
    """Strict files store a date or a time as text. Anything else, such as a duration, is left as it is."""
    is_time = text[2:3] == ":"
    try:
        moment = datetime.datetime.fromisoformat("2000-01-01T" * is_time + text.removesuffix("Z"))
        moment += datetime.timedelta(microseconds=round(moment.microsecond, -3) - moment.microsecond)
    except (OverflowError, ValueError):
        return text
    return _moment(moment.time() if is_time else moment)


def _moment(value: datetime.date | datetime.time | datetime.timedelta) -> str:
    """In ISO 8601's order, with no zeros for a time or for seconds that it does not have."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(abs(value.total_seconds()), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    text = str(value).removesuffix(" 00:00:00")
    return text.removesuffix(":00" if text.count(":") == 2 else "")


def _with_unit(section: str, is_conditional: bool, has_hyphen: bool) -> Callable[[float], str]:
    masked = _LITERAL.sub(lambda literal: " " * len(literal[0]), section)
    if not (digits := _DIGITS.search(masked)):
        return _plain
    before, after = _shown(section[: digits.start()]), _shown(section[digits.end() :])
    if not has_hyphen:  # in the unit of positive values, so that here each is a sign
        before, after = before.replace("-", ""), after.replace("-", "")
    before, after = re.sub(r"(?<!\w)[-+]|\((?!.*\))", "", before), re.sub(r"-(?!\w)", "", after)
    if after.count(")") > after.count("("):  # brackets around the digits are a sign too
        after = "".join(after.rsplit(")", 1))
    # A unit may be for other values, for thousands or millions, or for digits that the format moves, as 万 is.
    if is_conditional or digits[0].endswith(",") or " " in digits[0] or re.search(r"(?<![\w-])0", after):
        before, after = ("".join(c for c in side if c == "%" or category(c) == "Sc") for side in (before, after))
    scale, width = 100 if "%" in masked else 1, len(digits[0]) if set(digits[0]) == {"0"} else 0
    return lambda value: f"{before}{_plain(value * scale).zfill(width)}{after}".strip()


def _shown(codes: str) -> str:
    """What a part of a number format prints as it is, such as a unit or a currency."""

    def printed(literal: re.Match[str]) -> str:
        if currency := _CURRENCY.match(literal[0]):
            return currency[1]
        return {'"': literal[0][1:-1], "\\": literal[0][1:]}.get(literal[0][0], "")

    return _LITERAL.sub(printed, codes)


def _coded(value: float, code: str) -> str:
    """A postal code or an article's number, whose leading zeros are in its format."""
    digits = _plain(value).zfill(code.count("0"))
    return (
        code.replace("0", "{}").format(*digits)
        if digits.isdecimal() and len(digits) == code.count("0")
        else _plain(value)
    )


def _plain(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 digits


def _date(days: float, is_from_1904: bool, is_duration: bool) -> str:
    try:
        elapsed = datetime.timedelta(milliseconds=round(days * _DAY_MILLISECONDS))
        if is_duration:
            return _moment(elapsed)
        # Excel takes 1900 for a leap year, so its days before that March begin one later.
        epoch = datetime.datetime(1904, 1, 1) if is_from_1904 else datetime.datetime(1899, 12, 30 + (0 < days < 60))
        return _moment((epoch + elapsed).time() if elapsed.days == 0 else epoch + elapsed)
    except (OverflowError, ValueError):  # no such date
        return _plain(days)
