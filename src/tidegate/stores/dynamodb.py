"""dynamodb://, through boto3: a consistent read, and then a conditional write."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from functools import cache
from threading import Event
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ConnectionClosedError

from tidegate.errors import ConfigError, NotAppliedError, OneKeyError, StoreBusyError, StoreError
from tidegate.runtime.log import log
from tidegate.stores.base import url_options
from tidegate.stores.driver import Driver
from tidegate.stores.remote import RemoteStore, connect_timeout

_TABLE = {
    "AttributeDefinitions": [{"AttributeName": "digest", "AttributeType": "B"}],
    "KeySchema": [{"AttributeName": "digest", "KeyType": "HASH"}],
    "BillingMode": "PAY_PER_REQUEST",
}
_TTL = {"Enabled": True, "AttributeName": "expires"}
_NEEDED = "the table needs the binary partition key 'digest', no sort key, and TTL on 'expires'"
_THROTTLED = ("ProvisionedThroughputExceeded", "Throttling", "RequestLimitExceeded")
_ITEMS_A_SCAN = 1000  # few enough to come within the deadline


class DynamoDBDriver(Driver):
    lanes = 8
    largest_record = 400_000
    default_timeout = 1.0

    def __init__(self, url: str, store: RemoteStore) -> None:
        super().__init__(url, store)
        if not (named := re.fullmatch(r"(?a)dynamodb://([\w.-]{3,255})/?(\?[^@]*)?", url)):
            raise ConfigError(
                "write dynamodb://TABLE, with 3 to 255 letters, digits, '_', '-' and '.'; "
                "the region, credentials and endpoint come from boto3's own settings"
            )
        url_options(url, ())
        self._table, self._ttl_is_settled = named[1], Event()
        # A session takes long to load, so the connections of a process share one.
        self._session = cache(lambda _process: boto3.Session())

    def connect(self) -> None:
        config = Config(
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=connect_timeout(self.timeout),
            read_timeout=self.timeout,
        )
        # A client that is made while a role's credentials cannot be had never looks again.
        if not (session := self._session(os.getpid())).get_credentials():
            raise NotAppliedError("boto3 found no credentials")
        self._client = session.client("dynamodb", config=config)

    def close(self) -> None:
        self._client.close()

    def get(self, key: bytes) -> tuple[bytes, Any]:
        item = self._read("get_item", Key={"digest": {"B": key}}).get("Item")
        return (item["record"]["B"], item["version"]) if item else (b"", None)

    def put(self, key: bytes, record: bytes, version: Any, ttl: float) -> bool:
        if len(record) > self.largest_record:  # as rates that are given with each call can make it
            raise OneKeyError("one key's sliding logs do not fit in a DynamoDB item")
        item = {"digest": {"B": key}, "record": {"B": record}, "version": {"B": os.urandom(8)}}
        item_ends = {"expires": {"N": str(int(time.time() + ttl))}}
        unchanged: dict[str, Any] = {"ConditionExpression": "attribute_not_exists(version)"}
        if version:
            unchanged = {"ConditionExpression": "version = :seen"}
            unchanged["ExpressionAttributeValues"] = {":seen": version}
        lost = "ConditionalCheckFailed"
        return self._call("put_item", lost, Item=item | item_ends, **unchanged) is not None

    def clear(self) -> None:
        start: dict[str, Any] = {}
        while start.get("ExclusiveStartKey", True):
            page = self._read("scan", ProjectionExpression="digest", Limit=_ITEMS_A_SCAN, **start)
            for key in page["Items"]:
                self._call("delete_item", Key=key)
            start = {"ExclusiveStartKey": page.get("LastEvaluatedKey")}

    def sweep(self) -> None:
        """Turn TTL on. That needs a table that is ready, which its maker may not live to see."""
        if self._ttl_is_settled.is_set():
            return
        try:
            told = self._call("describe_time_to_live")["TimeToLiveDescription"]
            if told["TimeToLiveStatus"] == "DISABLED":
                # Of those who race, all but the first are told that this is invalid.
                self._call("update_time_to_live", "Validation", TimeToLiveSpecification=_TTL)
        except NotAppliedError as error:
            log.warning("%s keeps expired items unless TTL is on: %s", self.store.location, error)
        except (StoreError, BotoCoreError):
            return  # the next sweep asks again
        self._ttl_is_settled.set()

    def _read(self, method: str, **arguments: Any) -> Any:
        """Make the table if there is none, and wait for it as long as for a reply."""
        arguments["ConsistentRead"], deadline = True, time.monotonic() + self.timeout
        # A connection may have died while the process was frozen, and a read is safe to repeat.
        with suppress(ConnectionClosedError):
            if found := self._call(method, "ResourceNotFound", **arguments):
                return found
            self._call("create_table", "ResourceInUse", **_TABLE)
        while not (found := self._call(method, "ResourceNotFound", **arguments)):
            if time.monotonic() > deadline:
                raise NotAppliedError("the table is being created")
            time.sleep(0.1)
        return found

    def _call(self, method: str, expected: str | None = None, **arguments: Any) -> Any:
        """Return the reply, or None for the error that is `expected`."""
        try:
            return getattr(self._client, method)(TableName=self._table, **arguments)
        except ClientError as error:
            code = error.response["Error"].get("Code", "").removesuffix("Exception")
            if code == expected:
                return None
            # The later lines of a complaint about a signature quote the session's token.
            cause = str(error).partition("\n")[0]
            if code in _THROTTLED:
                raise StoreBusyError(cause) from None
            if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
                raise StoreError(cause) from None
            advice = f"; {_NEEDED}" if method == "create_table" or code == "Validation" else ""
            raise NotAppliedError(cause + advice) from None
