"""The signals at which a run, or a sweep, saves and stops."""

import signal

# Ctrl-C and Ctrl-Break, a closed terminal, a scheduler's stop, and its warnings before one.
_NAMES = ("SIGINT", "SIGBREAK", "SIGHUP", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU")


def stop_signals() -> list[signal.Signals]:
    """Those that this system has. Under `nohup`, a closed terminal stops nothing."""
    found = {name: getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
    if "SIGHUP" in found and signal.getsignal(found["SIGHUP"]) == signal.SIG_IGN:
        del found["SIGHUP"]
    return list(found.values())
