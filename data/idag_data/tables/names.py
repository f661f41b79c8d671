"""Decides which spellings are one category (Male, male) and which are two (Aa, aa)."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from idag_data.errors import fold

BLANKS = frozenset({"", "na", "n/a", "nan", "null", "#n/a", "<na>", "?"})
"""The keys that mean "no value"."""

_GENOTYPE = re.compile(r"(?:([a-z])[/|]?\1 ?)+")
_SHORT_CODE = re.compile(r"[a-zμω]{1,2}\d*")
_SHORT_WORDS = frozenset("y n m f t x no ok on up si ja hi lo dr mr ms am pm".split())  # noqa: SIM905
_DECIMAL_CODE = re.compile(r"\d+\.\d*[1-9]\d*")
_MIN_SHARE = 0.15  # Of a name's rows in a domain. A rarer spelling is a typo.
_MIN_ROWS = 5


def without_zero_decimals(text: str) -> str:
    """Removes a trailing ".0" or ",00" from a whole number."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", text.strip())


def name_key(text: str) -> str:
    """Normalises a name, ignoring case, spacing, a full stop and a whole number's ".0".

    "01" and "1" stay different.
    """
    whole = without_zero_decimals(fold(unicodedata.normalize("NFKC", text)))
    return re.sub(r"(?<=\w)\.$", "", whole)


def _as_written(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).split()).removesuffix(".")


def category_key(text: str, exact: Collection[str] = ()) -> str:
    """Returns `name_key`, or the name as it is written if that key is among the `exact`."""
    return _as_written(text) if (key := name_key(text)) in exact else key


def is_code(key: str) -> bool:
    """Tests whether a name is a code, in which letter case or a final zero can matter."""
    return key.isdigit() or bool(_SHORT_CODE.fullmatch(key) or _GENOTYPE.fullmatch(key))


def _mixed_within_domains(
    texts: Sequence[str], domains: Sequence[str], keys: dict[str, str]
) -> set[str]:
    """Returns the keys for which two spellings are both common within a domain."""
    counts = defaultdict[tuple[str, str], Counter[str]](Counter)
    for (text, domain), count in Counter(zip(texts, domains, strict=True)).items():
        if text in keys:
            counts[keys[text], domain][_as_written(text)] += count
    mixed, total = Counter[str](), Counter[str]()
    for (key, _), spellings in counts.items():
        total[key] += spellings.total()
        mixed[key] += spellings.total() - max(spellings.values())
    return {key for key in total if mixed[key] >= max(_MIN_ROWS, _MIN_SHARE * total[key])}


def exact_keys(texts: Sequence[str], domains: Sequence[str] | None = None) -> frozenset[str]:
    """Finds the `name_key`s whose spellings are different categories.

    Those are genotypes (AA, Aa, aa), whole codes among decimal ones (250, 250.0, 250.01), and
    short codes whose spellings are in common use within the same `domains` (mM and mm). Words never
    are, nor is a code that each domain spells in its own way.
    """
    keys = {text: name_key(text) for text in set(texts)}
    spellings = defaultdict[str, set[str]](set)
    for text, key in keys.items():
        if is_code(key) and key not in BLANKS:
            spellings[key].add(_as_written(text))
    if not (varied := {key for key, variants in spellings.items() if len(variants) > 1}):
        return frozenset()
    coded = {text: key for text, key in keys.items() if key in varied}
    mixed = set() if domains is None else _mixed_within_domains(texts, domains, coded)
    genotypes = set(filter(_GENOTYPE.fullmatch, varied))
    has_heterozygote = any(
        text not in (text.lower(), text.upper()) for key in genotypes for text in spellings[key]
    )
    exact = genotypes if has_heterozygote else set()
    if any(not key.isdigit() for key in mixed - _SHORT_WORDS):
        exact |= {key for key in varied if not key.isdigit()}
    has_decimals = any(map(_DECIMAL_CODE.fullmatch, keys.values()))
    numbers = {key for key in varied if key.isdigit() and len(key) >= 3}
    return frozenset(exact | (numbers if has_decimals else numbers & mixed))
