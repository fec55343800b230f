"""Short ways to look at a plan."""


def wanted(plan, kind):
    return {change.name: change.after for change in plan.changes if change.kind == kind}


def content(plan, path):
    state = next(change.after for change in plan.changes if change.name == path)
    return state if isinstance(state, str) else state["content"]


def notes(plan, kind):
    return {note.subject: note.reason for note in plan.notes if note.kind == kind}
