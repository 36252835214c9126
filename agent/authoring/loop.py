"""The loop: a model gets the brief and the tools, and works until it stops or a limit does."""

from collections.abc import Callable
from dataclasses import dataclass

from justgoal_kernels.runtime.errors import UsageError

from .budget import Budget
from .model import CannotContinue, Client
from .tools import SCHEMAS, Tools
from .transcript import Transcript

HAND_OVER_AT = 0.6  # of the context window; the rest is for one more result and one more reply
ASK_FOR_NOTES = (
    "Your context is nearly full. Write the notes that you need to go on: what you tried, what you measured, and what "
    "is next. You will then start afresh with the brief, these notes and the workspace as it is."
)
REMINDER = "No submission has won yet. Go on if you can do better; otherwise say why you cannot."
FINISHED = "the model finished"
_CUT_SHORT = "Your reply reached its token limit and was cut short. Go on, in smaller steps."
_INTERRUPTED = "The run was interrupted here, so this call may or may not have taken effect."


@dataclass
class Loop:
    brief: str
    client: Client
    tools: Tools
    transcript: Transcript
    budget: Budget
    has_won: Callable[[], bool]
    log: Callable[[str], None]

    def run(self) -> str:
        """Works on from wherever the transcript ends. Returns why it stopped."""
        if not self.transcript.messages:
            self.transcript.say(self.brief)
        elif self.transcript.unanswered():
            self._decline(_INTERRUPTED)
        elif self.transcript.messages[-1]["role"] == "assistant":
            self.transcript.say("The run was interrupted. Go on.")
        while not (limit := self.budget.reached()):
            try:
                if ending := self._turn():
                    return ending
            except CannotContinue as error:
                if all(message["role"] == "user" for message in self.transcript.messages):
                    raise UsageError(f"the server will not take even the brief: {error}") from None
                self._start_afresh(self.transcript.notes, str(error))
        return f"reached {limit}"

    def _turn(self) -> str | None:
        transcript = self.transcript
        handing_over = transcript.said(ASK_FOR_NOTES)
        if (reply := self.client.ask(transcript.messages, SCHEMAS, may_call=not handing_over)) is None:
            return None
        self.budget.charge(turns=1)
        transcript.replies.append({key: value for key, value in reply._asdict().items() if key != "content"})
        text = "\n".join(block["text"] for block in reply.content if block["type"] == "text").strip()
        self.log(f"{self.budget.spent}: {text or reply.stop_reason}")
        if reply.stop_reason == "refusal":
            details = reply.stop_details or {}
            reason = details.get("explanation") or text or "it gave no reason"
            transcript.ending = f"{reply.model} refused ({details.get('category') or 'no category'}): {reason}"
        transcript.add("assistant", *reply.content)  # saves the ending too, so that no resumed run asks again

        if transcript.ending:
            return transcript.ending
        if handing_over or reply.stop_reason == "model_context_window_exceeded":
            self._start_afresh(text if handing_over and text else transcript.notes, "the context window is full")
            return None
        if reply.stop_reason == "pause_turn":
            return None
        if reply.stop_reason == "max_tokens":
            # The SDK parses a cut call as far as it goes, so it can look whole. None is run.
            self._decline("Not run: the reply was cut short.")
            transcript.say(_CUT_SHORT)
        elif reply.stop_reason not in ("tool_use", "end_turn", "stop_sequence"):
            return f"the server stopped for a reason that this release does not know: {reply.stop_reason}"
        elif transcript.unanswered():
            self._run_calls()
        elif self.has_won() or transcript.said(REMINDER):
            return FINISHED
        else:
            transcript.say(REMINDER)
        if sum(reply.usage.values()) > HAND_OVER_AT * self.client.model.context and len(transcript.messages) > 3:
            transcript.say(ASK_FOR_NOTES)
        return None

    def _run_calls(self) -> None:
        for call in self.transcript.unanswered():
            arguments = call["input"] if isinstance(call["input"], dict) else {}
            self.log(f"{call['name']} {arguments.get('command') or arguments.get('path') or ''}")
            self.transcript.answer(call, *self.tools.call(call["name"], arguments))
            self.budget.charge()

    def _decline(self, reason: str) -> None:
        for call in self.transcript.unanswered():
            self.transcript.answer(call, reason, failed=True)

    def _start_afresh(self, notes: str, cause: str) -> None:
        self.log(f"starting a new conversation in the same workspace: {cause}")
        transcript = self.transcript
        transcript.earlier.append(transcript.messages)
        transcript.messages, transcript.notes = [], notes
        told = f"Your notes:\n\n{notes}" if notes else "You left no notes."
        transcript.say(f"{self.brief}\n## So far\n\nYou have worked on this already: see the workspace. {told}")
