"""Starts the `idag` command, as a program of its own."""

from idag_bench.settings.allocator import restart_with_huge_pages


def start() -> None:
    restart_with_huge_pages()
    from idag_bench.cli import main  # After the restart, so that it is imported only once.

    main()


if __name__ == "__main__":
    start()
