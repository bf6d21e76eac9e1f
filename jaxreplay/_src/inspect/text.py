"""The text form of a state."""

from jaxreplay._src.episodes.state import State
from jaxreplay._src.inputs.schema import summary
from jaxreplay._src.inspect.facts import counts_of, settings_of, span, stored_fields


def state_text(state: State, title: str = "State") -> str:
    counts, facts = counts_of(state), settings_of(state)
    if not isinstance(counts, str):
        stack = {"stack": state.stack_shape} if state.stack_shape else {}
        totals = {name: span(values) for name, values in counts.totals.items()}
        facts = stack | totals | facts | {"bytes": f"{state.nbytes:_}"}
        if state.offload:
            facts["offloaded_bytes"] = f"{state.offload.nbytes:_}"
    words = [counts] if isinstance(counts, str) else []
    lines = [", ".join(words + [f"{name}={value}" for name, value in facts.items()])]
    lines += [f"{name}={summary(tree)}" for name, tree in stored_fields(state).items()]
    return f"{title}(\n" + "".join(f"  {line},\n" for line in lines) + ")"
