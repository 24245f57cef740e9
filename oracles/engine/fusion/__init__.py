"""Compiling the work of one tile, so that the other tiles take a few passes over memory and not hundreds.

Nothing here knows a rule. The rules run once on stand-ins, which note each of numpy's operations
(recording.py). Those are gathered into loops (schedule.py), which LLVM compiles (loops.py, lanes.py,
native.py). A rule may branch on its values, so each program also checks that its tile takes the branches
that were recorded (programs.py).
"""
