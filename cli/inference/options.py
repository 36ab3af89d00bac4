"""The options that these commands share: which run, and which of its steps."""

from argparse import ArgumentParser, Namespace

import torch

from ..cpu import tune_process
from ..runs.load import Run, load_run


def parser_for(command: str) -> ArgumentParser:
    parser = ArgumentParser(f"gaugelab {command}", allow_abbrev=False)
    parser.add_argument("--run_dir", required=True, help="the run's folder")
    parser.add_argument("--step", type=int, help="a snapshot's step; by default the checkpoint")
    return parser


def open_run(given: Namespace) -> Run:
    tune_process()
    return load_run(given.run_dir, given.step)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
