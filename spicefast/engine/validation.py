"""Check a graph from a file before onnxruntime opens it."""

from typing import Any

from google.protobuf.message import Message


def references_file(message: Any) -> bool:
    """Whether `message` has external data or an EPContext node, either of which loads another file.

    The search is recursive, because a tensor may be in a subgraph, an attribute or a function.
    """
    if getattr(message, "external_data", None) or getattr(message, "op_type", None) == "EPContext":
        return True
    # Listing a tensor's fields would copy its data.
    fields = (field.name for field in message.DESCRIPTOR.fields if field.message_type)
    for name in fields:
        value = getattr(message, name)
        children = ([value] if message.HasField(name) else []) if isinstance(value, Message) else value
        if any(map(references_file, children)):
            return True
    return False
