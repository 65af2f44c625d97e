"""The entry point of the `corpuscle` command."""

import gc

from corpuscle.utils.imports import pause_garbage_collection


def start() -> None:
    """Import the CLI with garbage collection paused, then run it."""
    with pause_garbage_collection():
        from corpuscle.cli.main import main

        gc.freeze()  # otherwise the collector rescans the imported objects during the command and at exit
    main()


if __name__ == "__main__":
    start()
