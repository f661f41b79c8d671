import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor

from idag_data.cache import cache_folder, open_store


def values(*keys):
    with open_store("store") as store:
        return [store.get(key) for key in keys]


def test_writers_that_take_no_lock_lose_nothing_and_equal_work_makes_one_file():
    def write(number):
        with open_store("store") as store:
            store.put([(f"{number % 8}\n", bytes([number % 8]) * 999), ("same", b"\n")])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(32)))
    assert values(*(f"{n}\n" for n in range(8))) == [bytes([n]) * 999 for n in range(8)]
    assert values("same", "other") == [b"\n", None]
    assert len(list((cache_folder() / "store").iterdir())) == 8


def test_a_damaged_entry_is_absent_until_it_is_saved_again():
    with open_store("store") as store:
        store.put([("a", b"first"), ("b", b"second")])
        (path,) = (cache_folder() / "store").iterdir()
        path.write_bytes(path.read_bytes()[:-1] + b"?")
        assert values("a", "b") == [b"first", None]
        store.put([("b", b"second")])
    path.write_bytes(bytes(20))
    assert values("a", "b") == [None, b"second"]


def test_a_released_cache_is_still_read():
    with contextlib.closing(sqlite3.connect(cache_folder() / "store.sqlite")) as database, database:
        database.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB)")
        database.execute("INSERT INTO entries VALUES ('a', ?)", (b"old",))
    assert values("a", "b") == [b"old", None]
