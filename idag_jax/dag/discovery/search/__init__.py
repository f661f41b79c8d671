"""The search for the best-scoring graph, and its equivalence class."""
