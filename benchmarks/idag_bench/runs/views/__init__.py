"""The views that `--views` names, and `idag views`, which learns them."""
