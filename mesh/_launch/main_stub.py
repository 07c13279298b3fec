"""The __main__ of the processes that multiprocessing starts from a rank of spawn() or an actor.

multiprocessing runs this file by its path, in place of the user's script. It imports mesh, and so
torch, only when a class or function of that script is needed. See mesh/_launch/script.py.
"""


def __getattr__(name: str) -> object:
    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    import sys

    from mesh._launch import script

    return script.look_up(name, sys._getframe().f_back)
