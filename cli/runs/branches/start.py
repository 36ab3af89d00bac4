"""Prepare a branch that has saved nothing yet, and say how it differs from its parent."""

from typing import Any

from ...console import say
from ...lightning_internals import is_first_process
from ..folder import RunFolder
from ..identity import Identity
from ..parser import Parser
from ..progress import Opening
from ..record import Record
from ..training import Start
from .parent import Parent
from .past import SharedPast
from .replay import initial_weights, state_at_branch


def start_branch(cli: Parser, parent: Parent, folder: RunFolder) -> Start:
    """Any replay happens here."""
    if is_first_process():
        _announce(cli, parent)
    origin: dict[str, Any] = {
        "parent": str(parent.folder.path.resolve()),
        "branch_step": parent.step,
    }
    if parent.step == 0:
        cli.model.load_state_dict(initial_weights(parent, cli))
        return Start(Record(folder, cli.settings, parent.shared, origin), None, [Opening()])

    state = state_at_branch(parent, cli, folder.replay)
    if is_first_process() and state.replay_error is None:
        say("warning", "the parent logged no loss to check the replay against")
    elif is_first_process() and state.replay_error:
        say("warning", f"the replay's losses are up to {state.replay_error:.1e} from the parent's")
    origin["replay_error"] = state.replay_error
    record = Record(folder, cli.settings, parent.shared, origin)
    past = SharedPast(parent, record, is_over=parent.ended and not parent.changes(cli))
    return Start(record, state.path, [Opening(), past], settings_may_differ=True)


def _announce(cli: Parser, parent: Parent) -> None:
    say("branch", f"from step {parent.step:,} of {parent.folder.path}")
    base = parent.base_identity(cli)
    for stage in parent.stages:
        if stage.start > parent.step and base.differences(cli.updated(stage.identity)):
            say("note", f"its settings changed at step {stage.start:,}; these are the earlier ones")
            break
    old, new = base.options, Identity(cli.settings).options
    for name in parent.changes(cli):
        say("changed", f"{name} from {old.get(name)} to {new.get(name)}")
