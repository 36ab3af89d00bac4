"""A new run that starts from a step of an old one.

`parent` reads the old run, `replay` recovers its full state at that step, `carry_over` fits that
state to the new settings, and `past` gives the new run the curves and snapshots that they share.
`start` joins them.
"""
