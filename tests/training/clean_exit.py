"""Runs a script, and fails if its process group outlives it, which at times aborts Python."""

import runpy
import sys
import weakref

from torch import distributed

if __name__ == "__main__":
    groups, initialise = [], distributed.init_process_group

    def watched(*arguments, **options):
        initialise(*arguments, **options)
        groups.append(weakref.ref(distributed.group.WORLD))

    distributed.init_process_group = watched
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert [group() for group in groups] == [None]
