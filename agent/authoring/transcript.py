"""A goal's conversations, saved whole after every step. They are also the state that a run resumes from."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from justgoal_kernels.runtime.stored import records
from justgoal_kernels.runtime.stored.files import write_record

FORMAT = 1
Block = dict[str, Any]
Message = dict[str, Any]


_BLOCK_KEYS = {"text": ("text",), "tool_use": ("id", "name", "input")}


def _is_block(block: Block) -> bool:
    return isinstance(block.get("type"), str) and all(key in block for key in _BLOCK_KEYS.get(block["type"], ()))


class _StoredMessage(TypedDict):
    role: Literal["user", "assistant"]
    content: list[Annotated[Block, records.Rule("a content block", _is_block)]]


class _StoredReply(TypedDict):
    model: str


class _Stored(TypedDict):
    messages: list[_StoredMessage]
    earlier: list[list[_StoredMessage]]
    replies: list[_StoredReply]
    notes: str
    ending: str | None


@dataclass
class Transcript:
    path: Path
    messages: list[Message] = field(default_factory=list)  # only ever appended to: caches and signatures cover them
    earlier: list[list[Message]] = field(default_factory=list)  # conversations that filled the context window
    replies: list[dict[str, Any]] = field(default_factory=list)  # each one's model, stop reason and usage
    notes: str = ""  # what the model last wrote for its next conversation
    ending: str | None = None  # why the work stopped

    @classmethod
    def open(cls, folder: Path) -> "Transcript":
        if not (path := folder / "transcript.json").exists():
            return cls(path)
        record: Any = records.read(path, _Stored, FORMAT)
        return cls(path, *(record[each.name] for each in fields(cls)[1:]))

    def save(self) -> None:
        write_record(self.path, {"format": FORMAT} | {k: v for k, v in asdict(self).items() if k != "path"})

    def add(self, role: str, *blocks: Block) -> None:
        """Blocks for the role that spoke last join its message."""
        if self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": role, "content": list(blocks)})
        self.save()

    def say(self, text: str) -> None:
        self.add("user", {"type": "text", "text": text})

    def said(self, text: str) -> bool:
        """Whether this conversation has that message to the model."""
        return any({"type": "text", "text": text} in m["content"] for m in self.messages if m["role"] == "user")

    def unanswered(self) -> list[Block]:
        """The tool calls that have no result yet."""
        blocks = [block for message in self.messages[-2:] for block in message["content"]]
        start = next((index for index, block in enumerate(blocks) if block["type"] == "tool_use"), len(blocks))
        answered = sum(block["type"] == "tool_result" for block in blocks[start:])
        return [block for block in blocks if block["type"] == "tool_use"][answered:]

    def answer(self, call: Block, text: str, failed: bool) -> None:
        self.add("user", {"type": "tool_result", "tool_use_id": call["id"], "content": text, "is_error": failed})

    @property
    def models(self) -> list[str]:
        """Those that answered, which need not be the one that was asked for."""
        return list(dict.fromkeys(reply["model"] for reply in self.replies))
