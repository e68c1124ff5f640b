"""A spreadsheet's values as text: with all their digits, and with what a number format says that they are."""

import datetime
import re
from collections.abc import Callable
from functools import partial
from unicodedata import category

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')
_SECTION = re.compile(rf"(?:{_LITERAL.pattern}|[^;])+")  # for positive values, negative ones and zero
_CURRENCY = re.compile(r"\[\$([^\]-]*)")
_DIGITS = re.compile(r"general|[0#?](?:.*[0#?])?[.,]*|@", re.IGNORECASE)


def number_writer(number_format: str, epoch: datetime.datetime) -> Callable[[float], str]:
    """Rounding and thousands separators are not copied, since they lose digits and differ by locale."""
    sections = _SECTION.findall(number_format) or ["General"]
    first = sections[0]
    if is_date_format(first) and _LITERAL.sub("", first).lower() != "general":
        return partial(_date, epoch=epoch, is_duration=is_timedelta_format(first))
    if re.fullmatch(r"0[0 -]*0", code := _shown(first)) and "0" not in "".join(_LITERAL.findall(first)):
        return partial(_coded, code=code)
    is_conditional = bool(re.search(r"\[[<>=]", number_format))
    write = partial(_with_unit, is_conditional=is_conditional, has_hyphen="-" in _shown(first))
    positive, negative, zero = map(write, [*sections, first, first][:3])
    return lambda value: positive(value) if value > 0 else f"-{negative(-value)}" if value else zero(0)


def moment(value: datetime.date | datetime.time | datetime.timedelta) -> str:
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


def _date(value: float, epoch: datetime.datetime, is_duration: bool) -> str:
    try:
        return moment(from_excel(value, epoch, timedelta=is_duration))
    except (OverflowError, ValueError):  # no such date
        return _plain(value)
