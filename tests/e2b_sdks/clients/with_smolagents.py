"""An agent whose scripted model takes two steps that share a variable."""

from smolagents import ChatMessage, CodeAgent, Model

STEPS = iter(["import numpy\nx = int(numpy.arange(7).sum())\nprint(x)", "final_answer(x * 2)"])


class Scripted(Model):
    def generate(self, messages, **_):
        return ChatMessage(role="assistant", content=f"<code>\n{next(STEPS)}\n</code>")


with CodeAgent(tools=[], model=Scripted(), executor_type="e2b", verbosity_level=0, max_steps=2) as agent:
    print(agent.run("multiply"))
