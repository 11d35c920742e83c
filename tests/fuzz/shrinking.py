"""Shortens a failing program for as long as it fails in the same way."""

from fuzz.programs import PLAINEST_MODEL

PLAINEST_TRAINER = {"schedule": None, "sharded": False, "subclass": None}
PLAIN_SGD = {"optimizer": "sgd", "settings": {"learning_rate": 0.05, "momentum": 0.0}}


def shrink(program, outcome, outcome_of):
    """Returns the short program and its outcome."""
    shrunk = True
    while shrunk:
        shrunk, tried = False, 0
        while candidates := list(simpler(program))[tried:]:
            found = outcome_of(candidates[0])
            if found.failed and found.kind == outcome.kind:
                program, outcome, shrunk = candidates[0], found, True
            else:
                tried += 1
    return program, outcome


def simpler(program):
    actions = program.actions
    for index in range(len(actions)):
        yield program._replace(actions=actions[:index] + actions[index + 1 :])
    for name in program.store:
        yield program._replace(store={k: v for k, v in program.store.items() if k != name})
    for name, value in PLAINEST_MODEL.items():
        if program.model[name] != value and not program.mesh:
            yield program._replace(model={**program.model, name: value})
    for name in ("noise", "extras"):
        for dropped in program.model[name]:
            rest = [kind for kind in program.model[name] if kind != dropped]
            yield program._replace(model={**program.model, name: rest})
    for change in (PLAIN_SGD, *({name: value} for name, value in PLAINEST_TRAINER.items())):
        if (trainer := {**program.trainer, **change}) != program.trainer:
            yield program._replace(trainer=trainer)
