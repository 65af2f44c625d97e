"""Counts the subtasks of a question for which the model returned no usable reply."""

from corpuscle.agent.run_context import Agent


def record_failure(agent: Agent) -> None:
    """Increment `usage.failures`, which keeps the question's answer out of the batch cache."""
    with agent.run_context.lock:
        agent.run_context.usage.failures += 1
