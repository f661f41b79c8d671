"""The order of the training examples: endless shuffled epochs, with random access by step.

An epoch's order comes from the Simon block cipher, keyed by the seed, the domain and the epoch. It
equals that of TensorFlow's `random_index_shuffle`, which stored runs were trained on, and needs no
TensorFlow. Among hundreds of domains, a small one's rows are sorted by a hash instead, which is far
cheaper.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from idag_data.errors import InputError

ROUNDS = 8
_ROUND_BITS = 0b10101  # The start of the cipher's constant sequence, lowest bit first.
_ROWS_CACHED = 2**20
_MANY_DOMAINS, _FEW_ROWS = 200, 4096


def _word_bits(size: int) -> int:
    return max(8, -(-(size - 1).bit_length() // 2))


def _cipher_table(bits: int, key: Sequence[int]) -> NDArray[np.intp]:
    """Returns the encryption of every number of two words, which is a permutation of them."""
    mask = 2**bits - 1

    def rotate(word: NDArray[np.unsignedinteger] | int, by: int) -> NDArray[np.unsignedinteger]:
        return (word << by | word >> bits - by) & mask

    keys = [part & mask for part in key]
    for index in range(ROUNDS - len(key)):
        mixed = rotate(keys[-1], bits - 3) ^ rotate(keys[-1], bits - 4)
        keys.append(int(mask ^ 3 ^ _ROUND_BITS >> index & 1 ^ keys[index] ^ mixed))
    words = np.arange(mask + 1, dtype=np.min_scalar_type(mask))
    scrambled = rotate(words, 1) & rotate(words, 8) ^ rotate(words, 2)
    high, low = words[:, None], words
    for part in keys:
        high, low = low, high ^ (scrambled ^ part).take(low)
    return (high.astype(np.intp) << bits | low).ravel()


def epoch_order(size: int, key: Sequence[int]) -> NDArray[np.intp]:
    """Permutes `size` rows by cycle walking: each is encrypted until it is below `size`."""
    if size == 1:  # Its one row would take the longest walk, in every epoch.
        return np.zeros(1, np.intp)
    successor = _cipher_table(_word_bits(size), key)
    rows = successor[:size].copy()
    successor[:size] = np.arange(size)  # A row that has arrived stays.
    while True:
        for _ in range(min(len(successor) // size, 192)):
            rows = successor.take(rows, mode="wrap")  # That mode skips the check of bounds.
        if rows.max() < size:
            return rows
        successor = successor.take(successor)  # Each hop now goes twice as far.


def _hashed_orders(size: int, seed: int, domain: int, epochs: range) -> NDArray[np.intp]:
    """Permutes `size` rows once for each epoch, end to end, by sorting on SplitMix64."""
    words = np.arange(epochs.start * size, epochs.stop * size, dtype=np.uint64)
    words += np.uint64((seed * 2**32 + domain + 1) * 0x9E3779B97F4A7C15 % 2**64)
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return (words ^ words >> 31).reshape(-1, size).argsort(1).ravel()


def local_slice(batch_size: int, share: tuple[int, int]) -> slice:
    """Returns the slice of a batch that process `i` of `n` reads, for `share=(i, n)`."""
    index, count = share
    if batch_size < 1:
        raise InputError(f"The batch size must be at least 1, not {batch_size}.")
    if not 0 <= index < count or batch_size % count:
        raise InputError(f"A batch size of {batch_size} has no part {index} of {count}.")
    return slice(index * batch_size // count, (index + 1) * batch_size // count)


def check_start(start_step: int) -> None:
    if start_step < 0:
        raise InputError(f"start_step must not be negative, but is {start_step}.")


class Order:
    """Assigns each domain's rows to batches. `local` is this process's slice of a batch."""

    def __init__(self, sizes: Sequence[int], batch_size: int, seed: int, local: slice) -> None:
        self.sizes, self.batch_size, self.seed, self.local = sizes, batch_size, seed, local
        self._epochs = [
            functools.lru_cache(max(_ROWS_CACHED // size, 2))(epoch_order) for size in sizes
        ]

    def of_domain(self, domain: int, positions: NDArray[np.int64]) -> NDArray[np.intp]:
        """Returns the rows at increasing positions, [steps, batch], of a domain's stream."""
        size = self.sizes[domain]
        first, last = (int(position) // size for position in (positions[0, 0], positions[-1, -1]))
        if len(self.sizes) > _MANY_DOMAINS and size <= _FEW_ROWS:
            hashed = _hashed_orders(size, int(self.seed), domain, range(first, last + 1))
            return hashed[positions - first * size]
        keys = [(self.seed, domain, e % 2 ** _word_bits(size)) for e in range(first, last + 1)]
        orders = [self._epochs[domain](size, key) for key in keys]
        return (np.concatenate(orders) if last > first else orders[0])[positions - first * size]

    def rows(self, first_step: int, steps: int) -> NDArray[np.intp]:
        """Returns the rows to read, as [steps, batch, domain]."""
        positions = np.arange(steps * self.batch_size, dtype=np.int64).reshape(steps, -1)
        positions = first_step * self.batch_size + positions[:, self.local]
        return np.stack([self.of_domain(d, positions) for d in range(len(self.sizes))], axis=-1)
