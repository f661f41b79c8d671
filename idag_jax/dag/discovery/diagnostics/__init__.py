"""Tests of a discovered graph against the data, and the size of its effects."""
