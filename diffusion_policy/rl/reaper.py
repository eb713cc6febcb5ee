"""A program that ends the given processes, and their descendants, once its standard input closes.

The learner holds the other end, which closes however it dies. Ray's agents would otherwise outlive a killed learner by
a minute.
"""

import signal
import sys
import threading
from contextlib import suppress

import psutil

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the learner still has to save.
    family: set[psutil.Process] = set()
    for pid in sys.argv[1:]:
        with suppress(psutil.Error):
            family.add(psutil.Process(int(pid)))
    roots = list(family)
    reader = threading.Thread(target=sys.stdin.read)
    reader.start()
    while reader.is_alive():
        for root in roots:
            with suppress(psutil.Error):
                family.update(root.children(recursive=True))
        reader.join(5)
    for process in family:
        with suppress(psutil.Error):  # psutil also refuses a number that has since gone to another process.
            process.kill()
