"""Readers that give a `Dataset`: folders, arrays, named sets and TensorFlow Datasets."""
