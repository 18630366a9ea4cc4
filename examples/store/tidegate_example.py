import sqlite3
import time

from tidegate.stores.driver import Driver


class SQLiteDriver(Driver):
    def connect(self):
        path = self.url.partition("://")[2]
        self.db = sqlite3.connect(
            path, timeout=self.timeout, isolation_level=None, check_same_thread=False
        )
        self.db.execute("CREATE TABLE IF NOT EXISTS records (key PRIMARY KEY, record, expires)")

    def close(self):
        self.db.close()

    def get(self, key):
        row = self.db.execute("SELECT record FROM records WHERE key = ?", [key]).fetchone()
        return (row[0], row[0]) if row else (b"", None)

    def put(self, key, record, version, ttl):
        written = self.db.execute(
            "INSERT INTO records SELECT :key, :record, :expires"
            " WHERE (SELECT record FROM records WHERE key = :key) IS :version"
            " ON CONFLICT DO UPDATE SET record = :record, expires = :expires",
            {"key": key, "record": record, "version": version, "expires": time.time() + ttl},
        )
        return written.rowcount == 1

    def clear(self):
        self.db.execute("DELETE FROM records")

    def sweep(self):
        self.db.execute("DELETE FROM records WHERE expires < ?", [time.time()])
