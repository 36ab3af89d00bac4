"""Configs are YAML 1.2, and may extend each other."""

from pathlib import Path

import pytest
from runs import refusal, small, summary

from gaugelab.cli.main import main
from gaugelab.cli.runs.identity import Identity
from gaugelab.cli.runs.parser import Parser


def options(*args):
    return Identity(Parser("fit", args).settings).options


def write(**texts):
    for name, text in texts.items():
        Path(f"{name}.yaml").write_text(text)


def test_a_users_config_extends_a_shipped_one_and_files_beside_it():
    Path("mine").mkdir()
    Path("mine/base.yaml").write_text("extends: clock-paper\ntrainer: {max_steps: 7}")
    Path("mine/quiet.yaml").write_text("extends: clock\nfisher: null")
    Path("mine/top.yaml").write_text("extends: [base.yaml, quiet.yaml]\nseed_everything: 3")
    expected = ["-c", "clock-paper", "--trainer.max_steps=7", "--fisher=null"]
    assert options("-c", "mine/top.yaml") == options(*expected, "--seed_everything=3")
    assert "extends" not in options("-c", "mine/top.yaml")


def test_numbers_and_words_are_read_as_typed():
    text = "seed_everything: 010\ndata: {init_args: {path: on}}\n"
    write(mine=text + "trainer: {default_root_dir: 2026-05-01, max_time: 01:10:00:00}")
    found = options("-c", "lm-quick", "-c", "mine.yaml")
    names = ("seed_everything", "data.path", "trainer.default_root_dir", "trainer.max_time")
    assert [found[name] for name in names] == [10, "on", "2026-05-01", "01:10:00:00"]


def test_a_switch_may_still_be_written_as_yes_or_no():
    write(mine="prefer_bf16: yes\nmodel: {init_args: {compile: no}}")
    found = options("-c", "clock", "-c", "mine.yaml")
    assert (found["prefer_bf16"], found["model.compile"]) == (True, False)


def test_dotted_and_nested_keys_both_apply():
    write(mine="trainer.max_steps: 7\ntrainer: {log_every_n_steps: 3}")
    found = options("-c", "clock", "-c", "mine.yaml")
    assert (found["trainer.max_steps"], found["trainer.log_every_n_steps"]) == (7, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("trainer: {max_steps: 5}\nfisher: null\ntrainer: {}", "on line 1 and on line 3"),
        ("trainer:\n  max_steps: 5\n  max_steps: 6", "'max_steps' is on line 2 and on line 3"),
        ("trainer: {max_steps: 5}\ntrainer.max_steps: 6", "sets trainer.max_steps twice"),
        ("trainer: included.yaml", "on line 1 and on line 2"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: clok", "Did you mean clock?"),
        ("extends: 5", "must name a config"),
    ],
)
def test_a_config_that_is_ambiguous_or_wrong_is_refused(text, cause):
    write(mine=text, included="max_steps: 5\nmax_steps: 6")
    assert cause in refusal(["fit", "-c", "clock", "-c", "mine.yaml"])


def test_run_dir_in_a_config_is_used_and_the_command_line_overlays_it(capsys):
    write(mine="run_dir: here\nfisher: null")
    for _ in range(2):
        main(small("synthetic-relu", "-c", "mine.yaml"))
    assert "finished  already" in capsys.readouterr().out
    main(small("synthetic-relu", "-c", "mine.yaml", "--run_dir=there"))
    assert summary("here")["step"] == summary("there")["step"] == 6
    assert "in full" in refusal(small("synthetic-relu", "--run=short"))
    assert not Path("runs").exists()
