# Compiled by mypyc.
"""Reading one line of an access log, in any of the known formats."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import orjson

from tidegate.cli.replay.fields import Fields
from tidegate.errors import ConfigError
from tidegate.runtime.clock import SECOND

Logged = tuple[int, str, str, str, int | None, tuple[str | None, ...]]
"""Unix microseconds, peer, method, target without its query, status, and the wanted headers."""

UNKNOWN_FORMAT = "it holds no request in a known format"

NO_RESPONSE = 0
"""The status of a request whose client left."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR_1974, _YEAR_2100 = 126_230_400, 4_102_444_800
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_LOCAL_TIME = re.compile(r"(\d\d?)/([A-Za-z]{3})/(\d{4}):(\d\d:\d\d:\d\d(?:\.\d+)?) ?([-+][\d:]+|)")

# The quantifiers are possessive, so that no line takes more than linear time.
_QUOTED = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
# What syslog, Docker Compose, kubectl or nginx's $host puts before a line.
_PREFIX = r'(?:[^\s"]++ ++){0,12}?'
_PEER = r"(?:\d++(?:\.\d++){3}(?::\d++)?|(?=\S*?::|(?:\w++:){7})[\da-fA-F:.]++|unix:)"
# The peer, ident, the user, the time, the request and the status. Ident is nearly always "-", so
# the peer is the first address before one, or else the first word before one.
# The user is the client's text. It may hold spaces and brackets, but never a bare quote.
_COMMON = re.compile(
    rf"(?>{_PREFIX}(?={_PEER} - )|{_PREFIX}(?=\S++ - (?!\[))|)(\S{{1,255}}+) \S++ "
    r'(?:""|(?:[^"\\]|\\.)*?) '
    r'\[([^\[\]"]{10,40}+)\] '
    rf'"([A-Za-z-]++) ++([^ ?"\\]*+(?:\\.[^ ?"\\]*+)*+){_QUOTED}" (\d{{3}})(?!\S)'
)
_COMBINED_TAIL = re.compile(rf' \S++ "({_QUOTED})" "({_QUOTED})"(?: "({_QUOTED})")?')
# The last is not part of the combined format, but nginx's packaged configuration adds it.
_COMBINED_HEADERS = ("referer", "user-agent", "x-forwarded-for")
_REQUEST = r'"(?P<method>[A-Za-z-]++) (?P<path>[^ "]++)'
_HAPROXY = re.compile(
    rf"{_PREFIX}(?P<ip>\S{{1,60}}):\w++ \[(?P<time>[^\]]{{20,30}}+)\] \S++ \S++ [-+\d/]++ "
    rf'(?P<status>-1|\d{{3}}) [^"]*+{_REQUEST}'
)
# The first time is that of the response. The second, and better one, is that of the request.
_ALB = re.compile(
    r"\w++ (?P<ts>\d{4}-\S++) \S++ (?P<ip>\S{1,60}):\d++ (?:\S++ ){4}(?P<status>-|\d{3}) "
    rf'(?:\S++ ){{3}}{_REQUEST}{_QUOTED}" "(?P<user_agent>{_QUOTED})"'
    r"(?:(?: \S++){7} (?P<time>\d{4}-\S++))?"
)
# Envoy's own format has the peer only at the end of X-Forwarded-For. Istio's has a quoted reason
# for failure before that header, and the peer as the fourth word after the last quoted field.
_ENVOY = re.compile(
    rf'{_PREFIX}\[(?P<time>\d{{4}}-[^\]]{{10,30}}+)\] {_REQUEST}{_QUOTED}" (?P<status>\d{{1,3}}) '
    rf'[^"]*+(?:"{_QUOTED}" \d[^"]*+)?"(?:-|(?:(?P<x_forwarded_for>[^"]*),)?+(?P<ip>[^"]++))" '
    rf'"(?P<user_agent>{_QUOTED})"(?:(?: "{_QUOTED}"){{3}}(?: \S++){{3}} (?P<ClientAddr>\S+:\d++))?'
)
# It has a time only if something has put one before it.
_UVICORN = re.compile(
    r"(?:(?:\S++ ++){0,2}?(?P<time>\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}+(?:Z|[-+][\d:]{4,5})?) ++)?+"
    rf'{_PREFIX}(?P<ip>\S{{1,60}}):\d++ - {_REQUEST}{_QUOTED}" (?P<status>\d{{3}})'
)
_JSON = re.compile(r'[^"{]{0,300}+(?=\{\s*+")')
_CLOUDFRONT = "date time x-edge-location sc-bytes c-ip cs-method cs(Host) cs-uri-stem sc-status"
_NO_VALUE = (None, "", "-", "REDACTED")
_LONGEST_HEADER = 1024


class LineReader:
    """Reads lines of any known format, keeping only the headers named, in lower case."""

    def __init__(self, headers: Sequence[str] = (), fields: Iterable[str] = ()) -> None:
        self._json = Fields(headers, fields)
        self._usual = Fields(headers, ())
        self._columns = _CLOUDFRONT.split()
        self._absent = (None,) * len(headers)
        self._tail_groups = [
            _COMBINED_HEADERS.index(name) + 1 if name in _COMBINED_HEADERS else 0
            for name in headers
        ]
        self._reads_tail = any(self._tail_groups)

    def read(self, line: str) -> Logged | str:
        """Return the request that `line` records, or why it cannot be read: "" for a comment.

        The reason never quotes the line, which may hold a credential.
        """
        line = line.lstrip()
        first = line[:1]
        try:
            if first == "{":
                return _logged(self._json, orjson.loads(line))
            if first in ("#", ""):
                if line.startswith("#Fields:"):
                    self._columns = line.split()[1:]
                return ""
            if match := _COMMON.match(line):
                peer, time, method, target, status = match.groups()
                headers: tuple[str | None, ...] = self._absent
                if self._reads_tail and (tail := _COMBINED_TAIL.match(line, match.end())):
                    headers = tuple([_given(group and tail[group]) for group in self._tail_groups])
                if "," in peer:  # X-Forwarded-For is logged in its place
                    peer = peer.rpartition(",")[2]
                return _text_time(time), peer, method, target, int(status), headers
            for pattern in _ALB, _HAPROXY, _ENVOY, _UVICORN:
                if match := pattern.match(line):
                    if pattern is _UVICORN and not match["time"]:
                        return "uvicorn's line has no time; add one, as `docker logs -t` does"
                    if pattern is _ENVOY and not (match["ip"] or match["ClientAddr"]):
                        return "Envoy's line has no address; set use_remote_address"
                    return _logged(self._usual, match.groupdict())
            if line[:1] == "[" and line[1:].lstrip()[:1] in ("", "{"):
                return "it starts a JSON array; put each object on a line, as jq -c '.[]' does"
            if match := _JSON.match(line):
                return _logged(self._json, orjson.loads(line[match.end() :]))
            if "\t" not in line:
                return UNKNOWN_FORMAT
            # CloudFront escapes what the client had escaped already.
            cells = line.replace("%25", "%").split("\t")
            return _logged(self._usual, dict(zip(self._columns, cells, strict=False)))
        except ConfigError as error:
            return str(error)
        except orjson.JSONDecodeError:
            return "it is not one whole JSON object"
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            # JSON can put a value of any type in any field.
            return "it is damaged, or its time, address, request or status is of an unknown form"


def _logged(names: Fields, fields: dict[str, Any]) -> Logged:
    time, peer, method, target, status, headers = names.read(fields)
    return (
        _time(time),
        peer.strip()[:255],
        method.strip(),
        target.strip().partition("?")[0],
        None if status is None else _status(status),
        tuple(map(_given, headers)),
    )


def _given(value: object) -> str | None:
    if not value or value in _NO_VALUE:
        return None
    text = str(value)
    # Shortened to bound the memory, it still differs from others, and a chain still ends the same.
    return text if len(text) <= _LONGEST_HEADER else f"{hash(text)},{text[-_LONGEST_HEADER:]}"


def _status(value: Any) -> int:
    if value in ("-", "-1", -1):
        return NO_RESPONSE
    if type(value) is not str or value.strip().isdecimal():
        status = int(value)
        if 0 <= status <= 999:
            return status
    raise ConfigError("its status is not a whole number such as 200")


def _time(value: Any) -> int:
    if type(value) is float and _YEAR_1974 <= value < _YEAR_2100:
        return round(value * SECOND)
    try:
        return _text_time(value) if type(value) is str else _unix_time(value)
    except ValueError:
        raise ConfigError(
            "its time is neither like 2027-01-15T08:00:00Z nor a Unix time; if another field has "
            "it, name that with --field time=NAME"
        ) from None


def _unix_time(number: float) -> int:
    # Caddy can also count in milliseconds or nanoseconds. A smaller number is a duration.
    for per_second in (1, 1000, SECOND, 1000 * SECOND):
        if _YEAR_1974 * per_second <= number < _YEAR_2100 * per_second:
            return round(number * SECOND / per_second)
    raise ValueError(number)


@lru_cache(maxsize=1024)
def _text_time(text: str) -> int:
    if ":" not in text:
        return _unix_time(float(text))
    if local := _LOCAL_TIME.fullmatch(text):
        day, month, year, clock, zone = local.groups()
        text = f"{year}-{_MONTHS.index(month.lower()) + 1:02}-{day:0>2}T{clock}{zone}"
    moment = datetime.fromisoformat(text.replace("/", "-"))
    since = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH
    if not 0 <= since.days < _YEAR_2100 // 86_400:
        raise ValueError(text)
    return since // timedelta(microseconds=1)
