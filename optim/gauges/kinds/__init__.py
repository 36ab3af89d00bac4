"""One file for each kind of gauge. `scale.py` holds what two of them share."""
