"""Causal discovery: learns a DAG over the columns of a table.

Imports run one way: `learn` and `inputs`, then `diagnostics`, `search` and `model`.
"""
