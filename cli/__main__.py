"""`python -m gaugelab.cli`, which is what `torchrun -m` needs."""

from .main import main

main()
