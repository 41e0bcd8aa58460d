"""Spare the Pythons that tests start the collections that take a third of their time, if they import torch."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
