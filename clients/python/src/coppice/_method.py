from dataclasses import dataclass

from google.protobuf.message import Message


@dataclass(frozen=True)
class Method[Request: Message, Reply: Message]:
    """One call of `coppice.v1`."""

    path: str
    request: type[Request]
    reply: type[Reply]
