"""The start of a study's local worker. It imports nothing heavy, so that it runs before torch is loaded."""

import os
import threading
import time

from bed_envs.support.commands import reduce_garbage_collection


def start_worker(parent: int) -> None:
    """Make a local worker end with the study, even if that is killed."""
    reduce_garbage_collection()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if os.name == "posix":  # elsewhere, a process keeps its parent's id
        threading.Thread(target=watch, daemon=True).start()
