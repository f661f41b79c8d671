"""DAG discovery on observed variables: moments → solver → search → equivalence class → tests."""
