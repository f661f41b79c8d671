from concurrent.futures import ThreadPoolExecutor

from idag_data.cache import Store, cache_location


def values(*keys):
    store = Store("store")
    return [store.get(key) for key in keys]


def test_concurrent_writers_lose_nothing_and_share_equal_files():
    def write(number):
        store = Store("store")
        store.put([(f"{number % 8}\n", bytes([number % 8]) * 999), ("same", b"\n")])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(32)))
    assert values(*(f"{n}\n" for n in range(8))) == [bytes([n]) * 999 for n in range(8)]
    assert values("same", "other") == [b"\n", None]
    assert len(list((cache_location() / "store").iterdir())) == 8


def test_a_damaged_entry_is_absent_until_it_is_saved_again():
    store = Store("store")
    store.put([("a", b"first"), ("b", b"second")])
    (path,) = (cache_location() / "store").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert values("a", "b") == [b"first", None]
    store.put([("b", b"second")])
    path.write_bytes(bytes(20))
    assert values("a", "b") == [None, b"second"]
