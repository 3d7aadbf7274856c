"""The tests' child processes run this as they start. A quarter of the time that a framework takes
to import goes to collections that find nothing."""

import gc

gc.set_threshold(100_000, 20, 100)
