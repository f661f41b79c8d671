"""Decoding and augmenting images."""
