"""A spreadsheet's values as text: with all their digits, and with what a number format says that they are."""

import datetime
import re
from collections.abc import Callable
from functools import partial

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')
_CURRENCY = re.compile(r"\[\$([^\]-]+)|(?<![\[_])((?:R|US|HK|NT)?\$|[€£¥￥₹₩₽₺₪]|(?<=\")[A-Z]{3}(?=\"))")


def number_writer(number_format: str, epoch: datetime.datetime) -> Callable[[float], str]:
    """Rounding and thousands separators are not copied, since they lose digits and differ by locale."""
    positive = number_format.split(";")[0]
    digits = _LITERAL.sub("", positive)
    if is_date_format(positive) and digits.lower() != "general":
        return partial(_date, epoch=epoch, is_duration=is_timedelta_format(positive))
    if "%" in digits:
        return lambda value: f"{_plain(value * 100)}%"
    if currency := _CURRENCY.search(positive):
        sign = currency[1] or currency[2]
        is_after = re.search("[0#]", _LITERAL.sub("", positive[: currency.start()])) or sign.isalpha()
        return lambda value: f"{_plain(value)} {sign}" if is_after else f"{'-' * (value < 0)}{sign}{_plain(abs(value))}"
    if re.fullmatch("00+", positive):  # a postal code or an article's number
        return lambda value: _plain(value).zfill(len(positive))
    return _plain


def moment(value: datetime.date | datetime.time | datetime.timedelta) -> str:
    """In ISO 8601's order, with no zeros for a time or for seconds that it does not have."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(abs(value.total_seconds()), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    text = str(value).removesuffix(" 00:00:00")
    return text.removesuffix(":00" if text.count(":") == 2 else "")


def _plain(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 digits


def _date(value: float, epoch: datetime.datetime, is_duration: bool) -> str:
    try:
        return moment(from_excel(value, epoch, timedelta=is_duration))
    except (OverflowError, ValueError):  # no such date
        return _plain(value)
